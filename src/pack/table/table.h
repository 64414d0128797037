// Tuned tables: CSV rows that name the kernel for a target, an SM count, an op and a shape.
#pragma once

#include <span>

#include "pack/catalog.h"
#include "pack/files.h"
#include "pack/targets.h"

namespace sennit::pack {

inline constexpr int kTableVersion = 1;
inline constexpr size_t kMostTableBytes = 64 * kMiB;
inline constexpr size_t kMostTableRows = 1'000'000;
inline constexpr int kMostSms = 65536;

// A call, as tables tell calls apart.
struct RowKey {
  const Target* target;
  int sm_count;
  size_t op;
  Shape shape;
  auto operator<=>(const RowKey&) const = default;
};

struct Row {
  RowKey key;
  size_t kernel;  // of its op
  int line = 0;
  size_t file = 0;  // in Tables::files
};

struct TableFile {
  fs::path path;
  int layer;  // rows of a lower layer win
  size_t rows;
};

// The rows of several files. Those of one layer agree with each other, and a repeated row is kept once.
struct Tables {
  std::vector<TableFile> files;
  std::vector<Row> rows;

  void add_layer(const Catalog& catalog, std::span<const fs::path> paths);
  [[nodiscard]] std::string where(const Row& row) const;  // "file:line"
};

// Errors begin with "file:line: ".
std::vector<Row> parse_table(const Catalog& catalog, std::string bytes, const std::string& file);

// The distinct calls in a table or a log of misses. It needs no kernel column.
std::vector<RowKey> read_calls(const Catalog& catalog, const fs::path& path);

// Adds a row, or replaces the one with its key. Other lines and columns stay as they were.
std::string with_row(const Catalog& catalog, std::string bytes, const std::string& file, const Row& row,
                     double microseconds);

// The same on a file, which need not exist. Atomic, and safe beside other writers.
void merge_row(const Catalog& catalog, const fs::path& path, const Row& row, double microseconds);

// Lines of a log of misses, with a column for every dimension in the catalog.
std::string calls_header(const Catalog& catalog);
std::string calls_line(const Catalog& catalog, const RowKey& key);

}  // namespace sennit::pack
