#include "runtime/data/numbers.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "runtime/base/text.h"

namespace tugline {
namespace {

using namespace std::string_view_literals;

constexpr double kMissing = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kMissingNumbers = {
    ""sv,     "?"sv,    "-"sv,    "."sv,   "na"sv,  "n/a"sv,  "#n/a"sv,     "<na>"sv,     "nan"sv,
    "-nan"sv, "null"sv, "none"sv, "\\n"sv, "inf"sv, "-inf"sv, "infinity"sv, "-infinity"sv};
constexpr std::array kCurrencies = {"$"sv, "€"sv, "£"sv, "¥"sv, "₹"sv};
constexpr std::array kWideSpaces = {"\u00a0"sv, "\u202f"sv};
constexpr std::array kGroupMarks = {"."sv, ","sv,          " "sv,         "'"sv,
                                    "’"sv, kWideSpaces[0], kWideSpaces[1]};

std::string_view take_digits(std::string_view& text) {
  const auto count = std::ranges::find_if_not(text, is_digit) - text.begin();
  const std::string_view digits = text.substr(0, count);
  text.remove_prefix(count);
  return digits;
}

bool may_be_grouped(std::string_view before, size_t digits_after) {
  return digits_after == 3 && !before.empty() && before.size() <= 3 && before[0] != '0';
}

/// Appends the digit groups that `mark` separates. In India, all but the last have two digits.
bool take_groups(std::string_view& text, std::string_view mark, std::string& plain) {
  size_t last = 0;
  while (take_prefix(text, mark)) {
    const std::string_view group = take_digits(text);
    if (last = group.size(); last != 3 && (last != 2 || mark != ",")) return false;
    plain += group;
  }
  return last == 3;
}

/// Appends the digits and separators of a number without its sign and exponent.
bool append_mantissa(std::string_view text, bool has_exponent, Notation& notation,
                     std::string& plain) {
  const std::string_view first = take_digits(text);
  plain += first;
  if (text.empty()) {
    if (!has_exponent) note_whole_number(first, notation);
    return !first.empty();
  }
  const auto* const mark =
      std::ranges::find_if(kGroupMarks, [&](auto each) { return text.starts_with(each); });
  if (mark == kGroupMarks.end()) return false;
  const bool is_point = text[0] == '.';
  const bool may_be_decimal = is_point || text[0] == ',';
  const std::string_view rest = text.substr(1);
  if (may_be_decimal && (is_digits(rest) || (is_point && rest.empty() && !first.empty()))) {
    bool is_decimal = true;
    if (has_exponent || !may_be_grouped(first, rest.size())) {
      ++notation.signs[is_point ? kDecimalPoint : kDecimalComma];
    } else if (notation.decimal != 0) {
      ++notation.signs[is_point ? kAmbiguousPoint : kAmbiguousComma];
      is_decimal = text[0] == notation.decimal;
    } else {
      throw BadCell{cat('\'', first, text, "' may be ", first, rest, " or ", first, '.', rest,
                        ", and the column does not show which; set `decimal` in [data], or ",
                        "--decimal of init and predict, to \".\" or \",\""),
                    /*is_fatal=*/true};
    }
    plain.append(is_decimal ? "." : "").append(rest);
    return true;
  }
  if (!may_be_grouped(first, 3) || !take_groups(text, *mark, plain)) return false;
  if (text.empty()) {
    if (may_be_decimal) ++notation.signs[is_point ? kDecimalComma : kDecimalPoint];
    return true;
  }
  if ((text[0] != '.' && text[0] != ',') || !is_digits(text.substr(1))) return false;
  ++notation.signs[text[0] == '.' ? kDecimalPoint : kDecimalComma];
  plain.append(".").append(text.substr(1));
  return true;
}

bool take_minus(std::string_view& text) { return take_prefix(text, "-") || take_prefix(text, "−"); }

/// Parses a number such as -12.5 in a third of the time of from_chars. Both operands of the
/// division are exact, so the result is the same.
bool parse_short_decimal(std::string_view text, Notation& notation, double& number) {
  const bool is_negative = text.starts_with('-');
  text.remove_prefix(is_negative ? 1 : 0);
  if (text.size() > 15) return false;
  int64_t digits = 0;
  int64_t scale = 1;
  size_t at = 0;
  for (; at < text.size() && is_digit(text[at]); ++at) digits = digits * 10 + (text[at] - '0');
  const size_t whole = at;
  if (whole == 0) return false;
  if (at < text.size() && text[at] == '.') {
    for (++at; at < text.size() && is_digit(text[at]); ++at, scale *= 10)
      digits = digits * 10 + (text[at] - '0');
  }
  if (at < text.size()) return false;
  if (at == whole) {
    note_whole_number(text, notation);
  } else if (!may_be_grouped(text.substr(0, whole), at - whole - 1)) {
    ++notation.signs[kDecimalPoint];
  } else if (notation.decimal == '.') {
    ++notation.signs[kAmbiguousPoint];
  } else {
    return false;
  }
  number = static_cast<double>(digits) / static_cast<double>(is_negative ? -scale : scale);
  return true;
}

std::string_view without_spaces(std::string_view text) {
  for (const std::string_view space : kWideSpaces) {
    take_prefix(text, space);
    take_suffix(text, space);
  }
  return trimmed(text);
}

[[gnu::noinline]] std::optional<double> unusual_number_in(std::string_view text,
                                                          Notation& notation) {
  std::string plain;
  if (to_plain_number(text, notation, plain)) return plain_number_in(plain);
  if (is_word(text, "true") || is_word(text, "yes")) return 1;
  if (is_word(text, "false") || is_word(text, "no")) return 0;
  if (std::ranges::any_of(kMissingNumbers, [&](auto word) { return is_word(text, word); }))
    return kMissing;
  // Accountants put a negative amount in brackets.
  const bool is_negative = take_minus(text) || (text.starts_with('(') && take_suffix(text, ")") &&
                                                take_prefix(text, "("));
  const double divisor = (is_negative ? -1 : 1) * (take_suffix(text, "%") ? 100 : 1);
  for (const std::string_view currency : kCurrencies) {
    if (take_prefix(text, currency) || take_suffix(text, currency)) break;
  }
  if (!to_plain_number(without_spaces(text), notation, plain)) return std::nullopt;
  const std::optional<double> number = plain_number_in(plain);
  if (!number || (is_negative && *number < 0)) return std::nullopt;
  return *number / divisor;
}

}  // namespace

void note_whole_number(std::string_view digits, Notation& notation) {
  notation.signs[kUngrouped] += digits.size() > 3 ? 1 : 0;
  if (digits.size() != 3) return;
  const int64_t number = (digits[0] * 256 + digits[1]) * 256 + digits[2];
  notation.signs[kHundreds] += number != notation.last_hundreds ? 1 : 0;
  notation.last_hundreds = number;
}

bool to_plain_number(std::string_view text, Notation& notation, std::string& plain) {
  plain.assign(!take_prefix(text, "+") && take_minus(text) ? "-" : "");
  const auto is_e = [](char character) { return lower_case(character) == 'e'; };
  const size_t length = std::ranges::find_if(text, is_e) - text.begin();
  const std::string_view exponent = text.substr(length);
  if (!exponent.empty()) {
    std::string_view digits = exponent.substr(1);
    if (!take_prefix(digits, "+")) take_prefix(digits, "-");
    if (!is_digits(digits)) return false;
  }
  if (!append_mantissa(text.substr(0, length), !exponent.empty(), notation, plain)) return false;
  plain += exponent;
  return true;
}

std::optional<double> plain_number_in(std::string_view text) {
  double number = 0;
  const char* const end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  return result.ec == std::errc() && result.ptr == end ? std::optional(number) : std::nullopt;
}

std::optional<double> number_in(std::string_view text, Notation& notation) {
  if (double number = 0; parse_short_decimal(text, notation, number)) return number;
  if (text.empty()) return kMissing;
  // A float with all of its digits is too long to be ambiguous.
  if (const auto number = text.size() > 15 ? plain_number_in(text) : std::nullopt) {
    ++notation.signs[text.find('.') == std::string_view::npos ? kUngrouped : kDecimalPoint];
    return std::isinf(*number) ? kMissing : *number;
  }
  return unusual_number_in(text, notation);
}

double number_of(std::string_view text, Notation& notation, std::span<const std::string> missing) {
  if (std::ranges::find(missing, text) != missing.end()) return kMissing;
  if (const std::optional<double> number = number_in(text, notation)) return *number;
  throw BadCell{cat(in_quotes(text), " is not a number; if it means that there is none, list it ",
                    "in `missing`")};
}

}  // namespace tugline
