// Whether text that is about to be passed over, as a title, a header or a note, has a table's row in it.
// This goes by its words alone, so it may refuse a file, but never says what a row means.
#pragma once

#include <string_view>

#include "pack/catalog.h"

namespace sennit::pack {

// It has as many cells as a row, and they name two of a target, an op and a kernel: the third may be
// misspelt.
bool holds_row(const Catalog& catalog, std::string_view text);

}  // namespace sennit::pack
