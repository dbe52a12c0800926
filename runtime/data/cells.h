#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

/// Helpers for parsing a cell's text, shared by all file formats.
namespace tugline {

/// Thrown for a value that cannot be used. The row's parser adds the line and the column.
struct BadCell {
  std::string cause;
  /// The fault concerns the whole column, so skipping the row would not help.
  bool is_fatal = false;
};

/// A cell's evidence about its column's number or date format. An ambiguous cell has two readings.
enum Sign : uint8_t {
  kDecimalPoint,    // 1.5, 1,234.50
  kDecimalComma,    // 1,5, 1.234,50
  kAmbiguousPoint,  // 11.833
  kAmbiguousComma,  // 11,833
  kHundreds,        // 968, unless the last such number was the same
  kUngrouped,       // 11833
  kDayFirst,        // 13/01/2024
  kMonthFirst,      // 01/13/2024
  kAmbiguousDate,   // 01/02/2024
  kSigns,
};

/// How to read the ambiguous cells of one column, and the count of each `Sign` seen in its cells.
struct Notation {
  /// '.' or ','. With 0, an ambiguous number is a fatal error.
  char decimal = '.';
  /// 'd' or 'm'. With 0, an ambiguous date stays text.
  char first_in_date = 0;
  std::array<uint32_t, kSigns> signs = {};
  int64_t last_hundreds = 0;
};

/// Whether it is a space or a control character.
constexpr bool is_blank(char character) { return static_cast<unsigned char>(character) <= ' '; }
constexpr bool is_digit(char character) { return character >= '0' && character <= '9'; }
constexpr char lower_case(char character) {
  return character >= 'A' && character <= 'Z' ? static_cast<char>(character + ('a' - 'A'))
                                              : character;
}

bool is_digits(std::string_view text);

/// Compares without regard to letter case. `word` must be in lower case.
bool is_word(std::string_view text, std::string_view word);

/// Removes `prefix` from `text` if it is there, and returns whether it was.
bool take_prefix(std::string_view& text, std::string_view prefix);
bool take_suffix(std::string_view& text, std::string_view suffix);

/// Returns `text` without the blanks around it.
std::string_view trimmed(std::string_view text);

/// Quotes `text` for an error message, and truncates it if it is long.
std::string in_quotes(std::string_view text);

}  // namespace tugline
