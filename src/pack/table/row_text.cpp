#include "pack/table/row_text.h"

#include <algorithm>

#include "pack/table/csv.h"
#include "pack/targets.h"
#include "pack/text.h"

namespace sennit::pack {

bool holds_row(const Catalog& catalog, std::string_view text) {
  const std::string separators = std::string(csv::kDelimiters) + "\"\r\n";
  size_t cells = 0;
  bool has_target = false;
  bool has_kernel = false;
  const OpSpec* named_op = nullptr;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of(separators), text.size());
    const std::string_view cell = trim(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
    if (cell.empty()) continue;
    ++cells;
    has_target |= is_target(cell);
    const auto is_named = [&](const auto& item) { return same_letters(item.name, cell); };
    for (const OpSpec& op : catalog) {
      if (is_named(op)) named_op = &op;
      has_kernel |= std::ranges::any_of(op.kernels, is_named);
    }
  }
  constexpr size_t kKeyCells = 3;  // target, sm_count and op
  if (named_op == nullptr) return has_target && has_kernel && cells > kKeyCells;
  return (has_target || has_kernel) && cells >= kKeyCells + named_op->dimensions.size();
}

}  // namespace sennit::pack
