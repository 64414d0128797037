#include "pack/table/shape.h"

#include <fmt/ranges.h>

#include "core/status.h"
#include "pack/table/csv.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

template <class Items>
size_t index_of(const Items& items, std::string_view kind, std::string_view name) {
  const auto found =
      std::ranges::find_if(items, [&](const auto& item) { return same_letters(item.name, name); });
  if (found == items.end()) {
    fail(SENNIT_INVALID_VALUE, "unknown {} {}: expected one of {}", kind, quote(name),
         fmt::join(names_of(items), ", "));
  }
  return static_cast<size_t>(found - items.begin());
}

int64_t read_value(const Dimension& dimension, std::string_view text) {
  if (!dimension.labels.empty()) {
    for (size_t i = 0; i < dimension.labels.size(); ++i) {
      if (same_letters(dimension.labels[i], text)) return static_cast<int64_t>(i);
    }
    fail(SENNIT_INVALID_VALUE, "expected one of {}, got {}", fmt::join(dimension.labels, ", "), quote(text));
  }
  const int64_t value = csv::parse_count(text);
  if (value < dimension.least || value > dimension.most) {
    fail(SENNIT_INVALID_VALUE, "expected {} to {}, got {}", dimension.least, dimension.most, value);
  }
  return value;
}

}  // namespace

size_t find_op(const Catalog& catalog, std::string_view name) { return index_of(catalog, "op", name); }

size_t find_kernel(const OpSpec& op, std::string_view name) { return index_of(op.kernels, "kernel", name); }

int64_t parse_value(const Dimension& dimension, std::string_view text) {
  try {
    return read_value(dimension, text);
  } catch (const Error& error) {
    fail(error.status(), "{}: {}", dimension.name, error.what());
  }
}

std::string format_value(const Dimension& dimension, int64_t value) {
  return dimension.labels.empty() ? std::to_string(value) : dimension.labels.at(static_cast<size_t>(value));
}

Shape parse_shape(const OpSpec& op, std::string_view text) {
  Shape shape{};
  std::vector<int> times_given(op.dimensions.size());
  for (const std::string_view word : split(text, ' ')) {
    if (word.empty()) continue;
    const std::vector<std::string_view> sides = split(word, '=');
    if (sides.size() != 2) fail(SENNIT_INVALID_VALUE, "shape: expected name=value, got {}", quote(word));
    const size_t i = index_of(op.dimensions, "dimension", sides[0]);
    shape.at(i) = parse_value(op.dimensions[i], sides[1]);
    ++times_given[i];
  }
  for (size_t i = 0; i < times_given.size(); ++i) {
    if (times_given[i] == 1) continue;
    fail(SENNIT_INVALID_VALUE, "{}: expected one value, got {}; {} takes {}", op.dimensions[i].name,
         times_given[i], op.name, fmt::join(names_of(op.dimensions), ", "));
  }
  return shape;
}

std::string format_shape(const OpSpec& op, const Shape& shape) {
  std::string text;
  for (size_t i = 0; i < op.dimensions.size(); ++i) {
    text += (i == 0 ? "" : " ") + op.dimensions[i].name + "=" + format_value(op.dimensions[i], shape.at(i));
  }
  return text;
}

}  // namespace sennit::pack
