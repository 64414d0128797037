#include "pack/table/csv.h"

#include <iconv.h>

#include "core/status.h"
#include "pack/text.h"

namespace sennit::pack::csv {
namespace {

constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

bool ends_line(char c) { return c == '\n' || c == '\r'; }

int count_line_endings(std::string_view text) {
  int count = 0;
  for (size_t i = 0; i < text.size(); ++i) count += ends_line(text[i]) && !text.substr(i).starts_with("\r\n");
  return count;
}

// "1,048,576", with one kind of separator.
std::optional<int64_t> parse_grouped(std::string_view text) {
  const size_t first = text.find_first_not_of("0123456789");
  if (first == std::string_view::npos) return parse_digits(text);
  if (first == 0 || first > 3 || text.front() == '0') return std::nullopt;
  // The last three are the no-break space, its narrow kind and the typographic apostrophe.
  for (const std::string_view separator :
       {",", ".", " ", "'", "_", "\xc2\xa0", "\xe2\x80\xaf", "\xe2\x80\x99"}) {
    std::string digits(text.substr(0, first));
    std::string_view rest = text.substr(first);
    for (; rest.starts_with(separator) && rest.size() >= separator.size() + 3; rest.remove_prefix(3)) {
      rest.remove_prefix(separator.size());
      digits += rest.substr(0, 3);
    }
    if (rest.empty()) return parse_digits(digits);
  }
  return std::nullopt;
}

// "4096.00" or "4.096,0".
std::optional<int64_t> parse_with_zero_fraction(std::string_view text) {
  const size_t mark = text.find_last_not_of('0');
  if (mark == std::string_view::npos || mark + 1 == text.size()) return std::nullopt;
  if ((text[mark] != '.' && text[mark] != ',') || text.find(text[mark]) != mark) return std::nullopt;
  return parse_grouped(text.substr(0, mark));
}

}  // namespace

std::string decode(std::string bytes) {
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return bytes;
  std::string text(bytes.size() * 2, '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t from_left = bytes.size();
  size_t to_left = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) != -1) {
    iconv(converter, &from, &from_left, &to, &to_left);
    iconv_close(converter);
  }
  if (from_left != 0) fail(SENNIT_INVALID_VALUE, "cannot be read as UTF-16; save it as UTF-8");
  text.resize(text.size() - to_left);
  return text;
}

Reader::Reader(std::string_view text) : rest_(text) {
  while (rest_.starts_with(kByteOrderMark)) rest_.remove_prefix(kByteOrderMark.size());
}

std::string_view Reader::peek_line() const { return {rest_.begin(), std::ranges::find_if(rest_, ends_line)}; }

void Reader::skip_line() {
  rest_.remove_prefix(peek_line().size());
  skip_line_ending();
}

void Reader::skip_line_ending() {
  if (rest_.starts_with('\r')) rest_.remove_prefix(1);
  if (rest_.starts_with('\n')) rest_.remove_prefix(1);
  ++line_;
  if (rest_.starts_with(kByteOrderMark)) rest_.remove_prefix(kByteOrderMark.size());  // files joined by `cat`
}

void Reader::read_cell(char delimiter, std::string& cell) {
  while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  // A doubled quote ends one quoted run and starts the next.
  for (bool first = true; rest_.starts_with('"'); first = false) {
    const size_t close = rest_.find('"', 1);
    if (close == std::string_view::npos) fail(SENNIT_INVALID_VALUE, "a quote is never closed");
    const std::string_view run = first ? rest_.substr(1, close - 1) : rest_.substr(0, close);
    line_ += count_line_endings(run);
    cell += run;
    rest_.remove_prefix(close + 1);
  }
  const auto* end = std::ranges::find_if(rest_, [=](char c) { return c == delimiter || ends_line(c); });
  cell.append(rest_.begin(), end);
  rest_ = {end, rest_.end()};
  if (const std::string_view trimmed = trim(cell); trimmed.size() != cell.size()) cell = std::string(trimmed);
}

void Reader::read(char delimiter, Record& record) {
  const char* start = rest_.data();
  record.line = line_;
  record.cells.clear();
  read_cell(delimiter, record.cells.emplace_back());
  while (rest_.starts_with(delimiter)) {
    if (record.cells.size() == kMostColumns) fail(SENNIT_INVALID_VALUE, "more than {} columns", kMostColumns);
    rest_.remove_prefix(1);
    read_cell(delimiter, record.cells.emplace_back());
  }
  record.text = {start, rest_.data()};
  skip_line_ending();
}

std::string join(std::span<const std::string> cells, char delimiter) {
  std::string line;
  for (const std::string& cell : cells) {
    if (&cell != cells.data()) line += delimiter;
    if (cell.find_first_of(std::string("\"\r\n") + delimiter) == std::string::npos) {
      line += cell;
      continue;
    }
    line += '"';
    for (const char c : cell) line.append(c == '"' ? 2 : 1, c);
    line += '"';
  }
  return line;
}

int64_t parse_count(std::string_view text) {
  const std::optional<int64_t> grouped = parse_grouped(text);
  const std::optional<int64_t> whole = parse_with_zero_fraction(text);
  if (grouped && whole) {
    fail(SENNIT_INVALID_VALUE, "{} could be {} or {}; write plain digits", quote(text), *whole, *grouped);
  }
  if (grouped) return *grouped;
  if (whole) return *whole;
  fail(SENNIT_INVALID_VALUE, "expected a whole number in plain digits, got {}", quote(text));
}

}  // namespace sennit::pack::csv
