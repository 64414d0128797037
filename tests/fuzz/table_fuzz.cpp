// Any bytes give rows or a sennit::Error, and a merge adds its row and changes no other.
#include <algorithm>
#include <cstdlib>

#include "core/status.h"
#include "pack/table/table.h"
#include "toy_catalog.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace sennit::pack;
  const std::string text(reinterpret_cast<const char*>(data), size);
  const Row added{{parse_target("sm_80").target, 108, toy::kGemm, {0, 4096, 16}}, 1};
  std::vector<Row> before;
  std::string merged;
  try {
    before = parse_table(toy::catalog(), text, "fuzz");
    merged = with_row(toy::catalog(), text, "fuzz", added, 1.5);
  } catch (const sennit::Error&) {
    return 0;
  }
  if (std::ranges::count(before, added.key, &Row::key) == 0) before.push_back(added);
  const auto as_expected = [&](const Row& old, const Row& row) {
    return row.key == old.key && row.kernel == (row.key == added.key ? added.kernel : old.kernel);
  };
  if (!std::ranges::equal(before, parse_table(toy::catalog(), merged, "fuzz"), as_expected)) std::abort();
  return 0;
}
