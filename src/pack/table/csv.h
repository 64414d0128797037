// CSV as editors and spreadsheets save it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sennit::pack::csv {

inline constexpr std::string_view kDelimiters = ",;\t|";
inline constexpr size_t kMostColumns = 1024;

// UTF-16 with a byte order mark becomes UTF-8. Other bytes stay as they are.
std::string decode(std::string bytes);

struct Record {
  int line = 0;                    // where it starts, from 1
  std::string_view text;           // as in the file, without the line ending
  std::vector<std::string> cells;  // unquoted and trimmed
};

class Reader {
 public:
  explicit Reader(std::string_view text);

  [[nodiscard]] bool done() const { return rest_.empty(); }
  [[nodiscard]] int line() const { return line_; }
  [[nodiscard]] std::string_view peek_line() const;
  void skip_line();

  // Throws if a quote is never closed, or past kMostColumns.
  void read(char delimiter, Record& record);

 private:
  void read_cell(char delimiter, std::string& cell);
  void skip_line_ending();

  std::string_view rest_;
  int line_ = 1;
};

std::string join(std::span<const std::string> cells, char delimiter);

// A count in any locale's spelling: "4096", "4096.0", "4,096", "4 096". Throws if the text is none, or
// could be two: "4.000".
int64_t parse_count(std::string_view text);

}  // namespace sennit::pack::csv
