#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

/// What all readers of a cell's text share, whatever file it comes from.
namespace tugline {

/// Thrown for a value that cannot be used. The reader of the row adds the place.
struct BadCell {
  std::string cause;
  /// It concerns the whole column, so skipping the row would not help.
  bool is_fatal = false;
};

/// What a cell shows of how its column is written. A doubtful cell can be read in two ways.
enum Sign : uint8_t {
  kDecimalPoint,   // 1.5, 1,234.50
  kDecimalComma,   // 1,5, 1.234,50
  kDoubtfulPoint,  // 11.833
  kDoubtfulComma,  // 11,833
  kHundreds,       // 968, unless the last such number was the same
  kUngrouped,      // 11833
  kDayFirst,       // 13/01/2024
  kMonthFirst,     // 01/13/2024
  kDoubtfulDate,   // 01/02/2024
  kSigns,
};

/// How to read the doubtful cells of one column, and the signs that its cells have given.
struct Notation {
  /// '.' or ','. With 0, a doubtful number is a fatal fault.
  char decimal = '.';
  /// 'd' or 'm'. With 0, a doubtful date stays text.
  char first_in_date = 0;
  std::array<uint32_t, kSigns> signs = {};
  int64_t last_hundreds = 0;
};

/// Spaces and control characters.
constexpr bool is_blank(char character) { return static_cast<unsigned char>(character) <= ' '; }
constexpr bool is_digit(char character) { return character >= '0' && character <= '9'; }
constexpr char lower_case(char character) {
  return character >= 'A' && character <= 'Z' ? static_cast<char>(character + ('a' - 'A'))
                                              : character;
}

bool is_digits(std::string_view text);

/// In any letter case. `word` is in lower case.
bool is_word(std::string_view text, std::string_view word);

/// Whether `text` began with `prefix`, which is then gone.
bool take_prefix(std::string_view& text, std::string_view prefix);
bool take_suffix(std::string_view& text, std::string_view suffix);

/// Without the blanks around it.
std::string_view trimmed(std::string_view text);

/// In quotes, and cut short if it is long: for a message.
std::string in_quotes(std::string_view text);

}  // namespace tugline
