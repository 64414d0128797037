// Walks a tuned table's text: past titles to the header, and then row by row. A row is never passed over:
// one that cannot be read where it stands is an error.
#pragma once

#include "core/status.h"
#include "pack/table/csv.h"
#include "pack/table/table.h"

namespace sennit::pack {

inline constexpr std::string_view kVersionPrefix = "# sennit-table ";

struct Header {
  std::string_view text;
  char delimiter = ',';
  std::vector<std::string> columns;  // in their standard spelling

  // Throws if two columns have this name.
  [[nodiscard]] std::optional<size_t> find(std::string_view name) const;
};

class TableReader {
 public:
  TableReader(const Catalog& catalog, std::string_view text) : catalog_(catalog), lines_(text) {}

  // Calls visit() at each row, and puts "file:line: " before any error.
  template <class Visit>
  void for_each_row(const std::string& file, Visit visit) {
    try {
      while (next()) visit();
    } catch (const Error& error) {
      fail(SENNIT_PACK_ERROR, "{}:{}: {}", file, record_.line, error.what());
    }
  }

  [[nodiscard]] const Header& header() const { return header_; }  // the last one seen
  [[nodiscard]] const csv::Record& record() const { return record_; }
  [[nodiscard]] RowKey key() const;
  [[nodiscard]] Row row() const;

 private:
  bool next();
  void find_header();
  bool take_header(const csv::Record& record, char delimiter);
  void refuse_rows_above(csv::Reader titles, int header_line);
  void refuse_swallowed_row() const;
  void refuse_split_number() const;
  [[nodiscard]] bool is_comment(csv::Reader at) const;
  [[nodiscard]] bool reads(std::string_view column) const;  // others are the user's own
  [[nodiscard]] std::string_view cell(std::string_view column) const;

  const Catalog& catalog_;
  csv::Reader lines_;
  Header header_;
  csv::Record record_;
  size_t rows_ = 0;
};

}  // namespace sennit::pack
