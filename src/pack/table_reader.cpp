#include "pack/table_reader.h"

#include <array>

#include "pack/shape.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

constexpr int kMostTitleLines = 1000;

std::string standard_name(std::string_view column) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> kAliases{{{"gfx", "target"},
                                                                                   {"arch", "target"},
                                                                                   {"cu_count", "sm_count"},
                                                                                   {"cu_num", "sm_count"},
                                                                                   {"smcount", "sm_count"},
                                                                                   {"cucount", "sm_count"}}};
  std::string name = lower(column);
  std::ranges::replace_if(name, [](char c) { return c == ' ' || c == '-'; }, '_');
  for (const auto& [alias, standard] : kAliases) {
    if (name == alias) return std::string(standard);
  }
  return name;
}

// A spreadsheet may have quoted the line, or padded it with delimiters.
void check_version(std::string_view line) {
  const std::string lowered = lower(line);
  const size_t at = lowered.find(kVersionPrefix.substr(2));
  if (at == std::string::npos) return;
  const std::string_view rest = trim(line.substr(at + kVersionPrefix.size() - 2));
  const std::optional<int64_t> version = parse_digits(rest.substr(0, rest.find_first_not_of("0123456789")));
  if (version && *version != kTableVersion) {
    fail(SENNIT_PACK_ERROR, "the table has format version {}, and this Sennit reads {}", *version,
         kTableVersion);
  }
}

bool is_blank(std::span<const std::string> cells) { return std::ranges::all_of(cells, &std::string::empty); }

}  // namespace

std::optional<size_t> Header::find(std::string_view name) const {
  const auto found = std::ranges::find(columns, name);
  if (found == columns.end()) return std::nullopt;
  const auto again = std::find(found + 1, columns.end(), name);
  if (again != columns.end()) {
    fail(SENNIT_PACK_ERROR, "columns {} and {} of the header both mean '{}'; remove one",
         found - columns.begin() + 1, again - columns.begin() + 1, name);
  }
  return static_cast<size_t>(found - columns.begin());
}

bool TableReader::take_header(const csv::Record& record, char delimiter) {
  if (std::ranges::none_of(record.cells, [](const std::string& cell) { return same_letters(cell, "op"); }))
    return false;
  Header header{record.text, delimiter, {}};
  for (const std::string& cell : record.cells) header.columns.push_back(standard_name(cell));
  if (!header.find("target")) return false;
  header_ = std::move(header);
  return true;
}

void TableReader::find_header() {
  bool seen_text = false;
  for (; !lines_.done() && lines_.line() <= kMostTitleLines; lines_.skip_line()) {
    const std::string_view line = lines_.peek_line();
    record_.line = lines_.line();
    check_version(line);
    if (trim(line).empty() || trim(line).starts_with('#')) continue;
    seen_text = true;
    for (const char delimiter : csv::kDelimiters) {
      csv::Record record;
      try {
        csv::Reader(line).read(delimiter, record);
      } catch (const Error&) {
        continue;  // a title need not be CSV
      }
      if (take_header(record, delimiter)) return lines_.skip_line();
    }
  }
  if (!seen_text && lines_.done()) return;
  record_.line = 1;
  fail(SENNIT_PACK_ERROR, "found no header: expected a line that names the columns target, sm_count and op");
}

bool TableReader::next() {
  if (header_.columns.empty()) find_header();
  while (!lines_.done()) {
    record_.line = lines_.line();
    const std::string_view line = trim(lines_.peek_line());
    if (line.empty() || line.starts_with('#') || line.starts_with("\"#") || line == "\x1a") {
      check_version(line);
      lines_.skip_line();
      continue;
    }
    lines_.read(header_.delimiter, record_);
    if (is_blank(record_.cells) || take_header(record_, header_.delimiter)) continue;
    const size_t width = header_.columns.size();
    if (record_.cells.size() > width && !is_blank(std::span(record_.cells).subspan(width))) {
      fail(SENNIT_PACK_ERROR, "the row has {} cells and the header {}; quote any cell that holds {}",
           record_.cells.size(), width, quote({&header_.delimiter, 1}));
    }
    if (++rows_ > kMostTableRows) fail(SENNIT_PACK_ERROR, "more than {} rows", kMostTableRows);
    return true;
  }
  return false;
}

std::string_view TableReader::cell(std::string_view column) const {
  const std::optional<size_t> index = header_.find(column);
  if (!index) fail(SENNIT_PACK_ERROR, "the row needs a column '{}', which the header lacks", column);
  if (*index >= record_.cells.size() || record_.cells[*index].empty()) {
    fail(SENNIT_PACK_ERROR, "{}: the cell is empty", column);
  }
  return record_.cells[*index];
}

RowKey TableReader::key() const {
  static const Dimension sm_count{.name = "sm_count", .most = kMostSms};
  RowKey key{.target = parse_target(cell("target")).target,
             .sm_count = static_cast<int>(parse_value(sm_count, cell("sm_count"))),
             .op = find_op(catalog_, cell("op")),
             .shape = {}};
  const std::vector<Dimension>& dimensions = catalog_[key.op].dimensions;
  for (size_t i = 0; i < dimensions.size(); ++i) {
    key.shape.at(i) = parse_value(dimensions[i], cell(dimensions[i].name));
  }
  return key;
}

std::optional<Row> TableReader::row() const {
  Row row{.key = key(), .kernel = 0, .line = record_.line};
  const OpSpec& op = catalog_[row.key.op];
  const std::string_view kernel = cell("kernel");
  if (std::ranges::any_of(op.retired, [&](const std::string& name) { return same_letters(name, kernel); }))
    return std::nullopt;
  row.kernel = find_kernel(op, kernel);
  if (!accepts(op.kernels[row.kernel], row.key.shape)) {
    fail(SENNIT_PACK_ERROR, "{} cannot compute {}", op.kernels[row.kernel].name,
         format_shape(op, row.key.shape));
  }
  return row;
}

}  // namespace sennit::pack
