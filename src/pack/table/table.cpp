#include "pack/table/table.h"

#include <map>
#include <set>

#include "pack/table/shape.h"
#include "pack/table/table_reader.h"

namespace sennit::pack {
namespace {

constexpr std::string_view kLogTitle = "# Calls that no tuned row served, for `sennit tune --shapes`";

using Cells = std::vector<std::pair<std::string, std::string>>;  // column and value

std::string decode(std::string bytes, const std::string& file) {
  try {
    return csv::decode(std::move(bytes));
  } catch (const Error& error) {
    fail(SENNIT_PACK_ERROR, "{}:1: {}", file, error.what());
  }
}

Cells cells_of(const Catalog& catalog, const RowKey& key) {
  const OpSpec& op = catalog.at(key.op);
  Cells cells{
      {"target", std::string(key.target->name)}, {"sm_count", std::to_string(key.sm_count)}, {"op", op.name}};
  for (size_t i = 0; i < op.dimensions.size(); ++i) {
    cells.emplace_back(op.dimensions[i].name, format_value(op.dimensions[i], key.shape.at(i)));
  }
  return cells;
}

// `line` with each of `cells` in its column, if the header has that column.
std::string fill(const Header& header, std::vector<std::string> line, const Cells& cells) {
  line.resize(header.columns.size());
  for (const auto& [column, value] : cells) {
    if (const std::optional<size_t> index = header.find(column)) line[*index] = value;
  }
  return csv::join(line, header.delimiter);
}

Header calls_columns(const Catalog& catalog) {
  Header header{.text = {}, .columns = {"target", "sm_count", "op"}};
  for (const OpSpec& op : catalog) {
    for (const Dimension& dimension : op.dimensions) {
      if (!header.find(dimension.name)) header.columns.push_back(dimension.name);
    }
  }
  return header;
}

// `text` with a last row of `cells`, and its header widened to any columns that it lacks.
std::string append_row(const std::string& text, Header header, const Cells& cells) {
  const std::string ending = text.find("\r\n") == std::string::npos ? "\n" : "\r\n";
  const bool is_new = header.columns.empty();
  std::string added;
  for (const auto& [column, value] : cells) {
    if (header.find(column)) continue;
    added += header.columns.empty() ? column : header.delimiter + column;
    header.columns.push_back(column);
  }
  std::string result = text;
  if (!is_new)
    result.insert(static_cast<size_t>(header.text.data() - text.data()) + header.text.size(), added);
  if (!result.empty() && !result.ends_with('\n')) result += ending;
  if (is_new) result += fmt::format("{}{}{}", kVersionPrefix, kTableVersion, ending) + added + ending;
  return result + fill(header, {}, cells) + ending;
}

}  // namespace

std::vector<Row> parse_table(const Catalog& catalog, std::string bytes, const std::string& file) {
  const std::string text = decode(std::move(bytes), file);
  std::vector<Row> rows;
  TableReader reader(catalog, text);
  const bool is_log = text.starts_with(kLogTitle);  // people keep it beside their tables
  reader.for_each_row(file, [&] {
    if (is_log && !reader.header().find("kernel")) return;
    rows.push_back(reader.row());
  });
  return rows;
}

void Tables::add_layer(const Catalog& catalog, std::span<const fs::path> paths) {
  const int layer = files.empty() ? 0 : files.back().layer + 1;
  std::map<RowKey, size_t> seen;
  for (const fs::path& path : paths) {
    std::string bytes = read_file(path, kMostTableBytes);
    const bool is_log = bytes.starts_with(kLogTitle);
    std::vector<Row> read = parse_table(catalog, std::move(bytes), path.string());
    if (is_log && read.empty()) continue;
    files.push_back({path, layer, read.size()});
    for (Row& row : read) {
      row.file = files.size() - 1;
      const auto [entry, is_new] = seen.emplace(row.key, rows.size());
      if (is_new) rows.push_back(row);
      const Row& first = rows[entry->second];
      if (first.kernel == row.kernel) continue;
      const OpSpec& op = catalog[row.key.op];
      fail(SENNIT_PACK_ERROR, "{}: gives {} to {} {}, but {} gives it {}; remove one", where(row),
           op.kernels[row.kernel].name, op.name, format_shape(op, row.key.shape), where(first),
           op.kernels[first.kernel].name);
    }
  }
}

std::string Tables::where(const Row& row) const {
  return files.at(row.file).path.string() + ":" + std::to_string(row.line);
}

std::vector<RowKey> read_calls(const Catalog& catalog, const fs::path& path) {
  const std::string text = decode(read_file(path, kMostTableBytes), path.string());
  std::set<RowKey> calls;
  TableReader reader(catalog, text);
  reader.for_each_row(path.string(), [&] { calls.insert(reader.key()); });
  return {calls.begin(), calls.end()};
}

std::string with_row(const Catalog& catalog, std::string bytes, const std::string& file, const Row& row,
                     double microseconds) {
  const std::string text = decode(std::move(bytes), file);
  const auto cells_for = [&](const Header& header) {
    Cells cells = cells_of(catalog, row.key);
    std::string time = fmt::format("{:.2f}", microseconds);
    if (header.delimiter == ';')
      std::ranges::replace(time, '.', ',');  // as the spreadsheet that saved it reads
    cells.emplace_back("kernel", catalog[row.key.op].kernels.at(row.kernel).name);
    cells.emplace_back("us", time);
    return cells;
  };

  std::string result;
  const char* copied = text.data();
  TableReader reader(catalog, text);
  reader.for_each_row(file, [&] {
    if (reader.row().key != row.key) return;
    const csv::Record& record = reader.record();
    result.append(copied, record.text.data());
    result += fill(reader.header(), record.cells, cells_for(reader.header()));
    copied = record.text.data() + record.text.size();
  });
  if (result.empty()) return append_row(text, reader.header(), cells_for(reader.header()));
  return result.append(copied, text.data() + text.size());
}

void merge_row(const Catalog& catalog, const fs::path& path, const Row& row, double microseconds) {
  const fs::path file = fs::weakly_canonical(fs::absolute(path));  // a link stays a link
  make_folder(file.parent_path());
  const FolderLock lock(file.parent_path());
  std::string bytes = fs::exists(file) ? read_file(file, kMostTableBytes) : "";
  write_atomically(file, with_row(catalog, std::move(bytes), path.string(), row, microseconds));
}

std::string calls_header(const Catalog& catalog) {
  return fmt::format("{}\n{}\n", kLogTitle, csv::join(calls_columns(catalog).columns, ','));
}

std::string calls_line(const Catalog& catalog, const RowKey& key) {
  return fill(calls_columns(catalog), {}, cells_of(catalog, key)) + "\n";
}

}  // namespace sennit::pack
