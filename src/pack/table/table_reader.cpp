#include "pack/table/table_reader.h"

#include <fmt/ranges.h>

#include <array>

#include "pack/table/row_text.h"
#include "pack/table/shape.h"
#include "pack/text.h"

namespace sennit::pack {
namespace {

constexpr int kMostTitleLines = 1000;
constexpr std::array<std::string_view, 3> kKeyColumns{"target", "sm_count", "op"};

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

// #N/A, #REF!, #NAME?
bool is_spreadsheet_error(std::string_view cell) {
  if (cell.starts_with('"')) cell = cell.substr(1, cell.find('"', 1) - 1);
  return cell == "#N/A" || cell.ends_with('!') || cell.ends_with('?');
}

Header header_from(const csv::Record& record, char delimiter) {
  Header header{record.text, delimiter, {}};
  for (const std::string& cell : record.cells) header.columns.push_back(standard_name(cell));
  return header;
}

[[noreturn]] void refuse_header(const Header& nearest) {
  std::vector<std::string_view> lacking;
  for (const std::string_view key : kKeyColumns) {
    if (std::ranges::count(nearest.columns, key) == 0) lacking.push_back(key);
  }
  if (nearest.columns.empty()) {
    fail(SENNIT_PACK_ERROR, "found no header: none of the first {} lines has a column '{}'", kMostTitleLines,
         fmt::join(lacking, "' or '"));
  }
  fail(SENNIT_PACK_ERROR, "the header has no column '{}'; a table needs {}", fmt::join(lacking, "' or '"),
       fmt::join(kKeyColumns, ", "));
}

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

bool TableReader::reads(std::string_view column) const {
  return column == "kernel" || std::ranges::count(kKeyColumns, column) != 0 ||
         std::ranges::any_of(catalog_, [&](const OpSpec& op) {
           return std::ranges::count(op.dimensions, column, &Dimension::name) != 0;
         });
}

// A line that starts with # is a comment, unless the # is what a cell of a row starts with.
bool TableReader::is_comment(csv::Reader at) const {
  const std::string_view line = trim(at.peek_line());
  if (!line.starts_with('#') && !line.starts_with("\"#")) return false;
  const size_t indent = header_.delimiter == '\t' ? at.peek_line().find_first_not_of('\t') : 0;
  if (indent >= header_.columns.size()) return true;
  if (reads(header_.columns[indent])) {
    return !is_spreadsheet_error(line.substr(0, line.find(header_.delimiter))) || !holds_row(catalog_, line);
  }
  csv::Record record;
  at.read(header_.delimiter, record);
  size_t last_key = 0;
  for (const std::string_view key : kKeyColumns) last_key = std::max(last_key, header_.find(key).value_or(0));
  const bool reaches_keys =
      last_key < record.cells.size() && !is_blank(std::span(record.cells).subspan(last_key));
  return !reaches_keys && !holds_row(catalog_, record.text);
}

bool TableReader::take_header(const csv::Record& record, char delimiter) {
  if (std::ranges::none_of(record.cells, [](const std::string& cell) { return same_letters(cell, "op"); }))
    return false;
  Header header = header_from(record, delimiter);
  if (!header.find("target")) return false;
  if (holds_row(catalog_, record.text))
    fail(SENNIT_PACK_ERROR,
         "the line has both a header's names and a row's values; is a line break missing?");
  header_ = std::move(header);
  return true;
}

// As sorting a table's lines leaves them.
void TableReader::refuse_rows_above(csv::Reader titles, int header_line) {
  for (; titles.line() < header_line; titles.skip_line()) {
    record_.line = titles.line();
    if (!holds_row(catalog_, titles.peek_line()) || is_comment(titles)) continue;
    fail(SENNIT_PACK_ERROR, "the row stands above the header, which is on line {}; move the header up",
         header_line);
  }
}

void TableReader::find_header() {
  const csv::Reader start = lines_;
  bool seen_text = false;
  Header nearest;  // of the lines that are none, the one with the most columns that are read
  int nearest_line = 1;
  const auto columns_read = [&](const Header& header) {
    return std::ranges::count_if(header.columns, [&](const std::string& name) { return reads(name); });
  };
  for (; !lines_.done() && lines_.line() <= kMostTitleLines; lines_.skip_line()) {
    const std::string_view line = trim(lines_.peek_line());
    record_.line = lines_.line();
    check_version(line);
    if (line.empty()) continue;
    seen_text |= !line.starts_with('#');
    for (const char delimiter : csv::kDelimiters) {
      csv::Reader after = lines_;
      try {
        after.read(delimiter, record_);
      } catch (const Error&) {
        continue;  // a title need not be CSV
      }
      if (take_header(record_, delimiter)) {
        refuse_rows_above(start, lines_.line());
        lines_ = after;
        return;
      }
      if (Header other = header_from(record_, delimiter); columns_read(other) > columns_read(nearest)) {
        nearest = std::move(other);
        nearest_line = record_.line;
      }
    }
  }
  if (!seen_text && lines_.done()) return;
  record_.line = nearest_line;
  refuse_header(nearest);
}

// Two stray quotes, such as ditto marks, make one cell of all that lies between them.
void TableReader::refuse_swallowed_row() const {
  if (lines_.line() == record_.line + 1) return;
  if (std::ranges::none_of(record_.cells, [&](const std::string& cell) { return holds_row(catalog_, cell); }))
    return;
  fail(SENNIT_PACK_ERROR,
       "a quote that opens here is closed on line {}, with a row inside; remove or double it",
       lines_.line() - 1);
}

// An unquoted 4,096 moves the cells after it, unseen if they hold no name and the last is empty.
void TableReader::refuse_split_number() const {
  const std::vector<std::string>& cells = record_.cells;
  if (header_.delimiter != ',' || cells.size() <= header_.columns.size()) return;
  for (size_t i = header_.columns.size(); i-- > 0;) {
    if (!reads(header_.columns[i]) || cells[i].empty()) continue;
    if (!parse_digits(cells[i])) return;
    if (cells[i].size() > 3 || cells[i + 1].size() != 3 || !parse_digits(cells[i + 1])) continue;
    fail(SENNIT_PACK_ERROR, "the row has {} cells and the header {}, so {},{} could be one number or two",
         cells.size(), header_.columns.size(), cells[i], cells[i + 1]);
  }
}

bool TableReader::next() {
  if (header_.columns.empty()) find_header();
  while (!lines_.done()) {
    record_.line = lines_.line();
    const std::string_view line = trim(lines_.peek_line());
    if (line.empty() || line == "\x1a" || is_comment(lines_)) {
      check_version(line);
      lines_.skip_line();
      continue;
    }
    lines_.read(header_.delimiter, record_);
    refuse_swallowed_row();
    if (is_blank(record_.cells) || take_header(record_, header_.delimiter)) continue;
    const size_t width = header_.columns.size();
    if (record_.cells.size() > width && !is_blank(std::span(record_.cells).subspan(width))) {
      fail(SENNIT_PACK_ERROR, "the row has {} cells and the header {}; quote any cell that holds {}",
           record_.cells.size(), width, quote({&header_.delimiter, 1}));
    }
    refuse_split_number();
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

Row TableReader::row() const {
  Row row{.key = key(), .kernel = 0, .line = record_.line};
  const OpSpec& op = catalog_[row.key.op];
  row.kernel = find_kernel(op, cell("kernel"));
  if (!accepts(op.kernels[row.kernel], row.key.shape)) {
    fail(SENNIT_PACK_ERROR, "{} cannot compute {}", op.kernels[row.kernel].name,
         format_shape(op, row.key.shape));
  }
  return row;
}

}  // namespace sennit::pack
