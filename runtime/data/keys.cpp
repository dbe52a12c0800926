#include "runtime/data/keys.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "runtime/base/text.h"
#include "runtime/data/dates.h"
#include "runtime/data/numbers.h"

namespace tugline {
namespace {

// The words that pandas and Hive treat as missing.
constexpr std::array<std::string_view, 12> kMissingValues = {
    "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "null", "NULL", "None", "\\N"};

enum CharacterClass : uint8_t { kDigit = 1, kMark = 2, kOther = 4 };

constexpr std::array<uint8_t, 256> kCharacterClasses = [] {
  std::array<uint8_t, 256> classes{};
  for (size_t i = 0; i < classes.size(); ++i) {
    const auto character = static_cast<char>(i);
    const bool is_mark =
        i >= 0x80 || std::string_view(".,+-/: '").find(character) != std::string_view::npos;
    classes[i] = is_digit(character) ? kDigit : is_mark ? kMark : kOther;
  }
  return classes;
}();

[[gnu::noinline]] std::string_view without_zero_fraction(std::string_view text) {
  const size_t point = text.find_last_not_of('0');
  if (point == std::string_view::npos || text[point] != '.') return text;
  const std::string_view whole = text.substr(0, point);
  return is_digits(whole.substr(whole.starts_with('-') ? 1 : 0)) ? whole : text;
}

// Spreadsheets switch to scientific notation at twelve digits.
constexpr double kLongId = 1e11;

[[noreturn]] void throw_rounded(std::string_view value) {
  throw BadCell{cat(in_quotes(value), " is a long id that has lost digits on its way through a ",
                    "float; export the column as text, or list it in `dense`")};
}

std::string_view literal(std::string_view text) {
  if (text.size() < 3) return text;
  if (text.size() >= 5 && text[text.size() - 3] == '+' &&
      std::abs(plain_number_in(text).value_or(0)) >= kLongId)
    throw_rounded(text);
  // A branch on the last character alone would mispredict: in ids and hex digests it is random.
  const char* const last_two = text.data() + text.size() - 2;
  if (std::memcmp(last_two, ".0", 2) == 0 || std::memcmp(last_two, "00", 2) == 0)
    return without_zero_fraction(text);
  if (text[0] == 'T' && (text == "True" || text == "TRUE")) return "true";
  if (text[0] == 'F' && (text == "False" || text == "FALSE")) return "false";
  return text;
}

std::string_view without_leading_zeros(std::string_view digits) {
  return digits.substr(std::min(digits.find_first_not_of('0'), digits.size() - 1));
}

/// `plain` holds what `to_plain_number` made of `text`. A whole number keeps all its digits.
std::string_view shortest_number(std::string_view text, std::string& plain) {
  if (const std::string_view whole = without_zero_fraction(plain);
      is_digits(whole.substr(whole.starts_with('-') ? 1 : 0))) {
    const std::string_view digits = without_leading_zeros(whole.substr(whole[0] == '-' ? 1 : 0));
    return plain = (whole[0] == '-' && digits != "0" ? "-" : "") + std::string(digits);
  }
  const std::optional<double> number = plain_number_in(plain);
  if (!number) return text;
  const double size = std::abs(*number);
  if (const size_t exponent = plain.find_first_of("eE"); exponent != std::string::npos) {
    const auto digits = std::ranges::count_if(plain.substr(0, exponent), is_digit);
    if (size >= 0x1p53 || (size >= kLongId && size >= std::pow(10.0, digits))) throw_rounded(text);
  }
  if (size >= 0x1p53) return text;
  NumberText shortest;
  return plain = text_of(*number, false, shortest);
}

std::string_view word_by_value(std::string_view text) {
  if (text.size() < 2 || text.size() > 5) return text;
  if (is_word(text, "true") || is_word(text, "yes")) return "1";
  if (is_word(text, "false") || is_word(text, "no")) return "0";
  return std::ranges::find(kMissingValues, text) == kMissingValues.end() ? text : "";
}

[[gnu::noinline]] std::string_view marked_value(std::string_view text, KeyRule rule,
                                                Notation& notation, std::string& buffer) {
  if (rule == KeyRule::kByValue && to_plain_number(text, notation, buffer))
    return shortest_number(text, buffer);
  if (to_iso_date(text, notation, buffer)) return buffer;
  return rule == KeyRule::kByValue ? text : literal(text);
}

}  // namespace

std::string_view canonical(std::string_view text, KeyRule rule, Notation& notation,
                           std::string& buffer) {
  if (rule == KeyRule::kLiteral) return literal(text);
  unsigned classes = 0;
  for (const char character : text)
    classes |= kCharacterClasses[static_cast<unsigned char>(character)];
  // Without punctuation, 12e3 is treated as a hex digest.
  if ((classes & kDigit) != 0 && (classes & kMark) != 0)
    return marked_value(text, rule, notation, buffer);
  if (rule == KeyRule::kVerbatim) return literal(text);
  if (classes != kDigit) return (classes & kDigit) != 0 ? text : word_by_value(text);
  note_whole_number(text, notation);
  return text[0] == '0' ? without_leading_zeros(text) : text;
}

std::string_view canonical_label(std::string_view text, std::string& buffer) {
  if (text.size() == 1 && is_digit(text[0])) return text;
  if (Notation notation; to_plain_number(text, notation, buffer)) {
    const std::optional<double> number = plain_number_in(buffer);
    if (number && std::abs(*number) < kLongId) return shortest_number(text, buffer);
  }
  buffer.resize(text.size());
  std::ranges::transform(text, buffer.begin(), lower_case);
  return buffer;
}

uint64_t seed_of_slot(std::string_view name) { return XXH3_64bits(name.data(), name.size()); }

uint64_t key_of(uint64_t slot_seed, std::string_view value) {
  return XXH3_64bits_withSeed(value.data(), value.size(), slot_seed);
}

std::string_view text_of(double number, bool is_single, NumberText& buffer) {
  if (std::isnan(number)) return {};
  if (std::abs(number) >= (is_single ? 0x1p24 : 0x1p53)) {
    throw BadCell{cat(number, " is stored as a float, which cannot hold so long an id; ",
                      "store the column as integers or text, or list it in `dense`")};
  }
  if (number == 0) return "0";
  // This matches how Python prints a float, and so how pandas writes it to CSV.
  const auto style =
      std::abs(number) < 1e-4 ? std::chars_format::scientific : std::chars_format::fixed;
  char* const begin = buffer.data();
  char* const end = begin + buffer.size();
  return {begin, is_single ? std::to_chars(begin, end, static_cast<float>(number), style).ptr
                           : std::to_chars(begin, end, number, style).ptr};
}

}  // namespace tugline
