#include "runtime/data/dates.h"

#include <algorithm>
#include <chrono>
#include <optional>

namespace tugline {
namespace {

namespace chrono = std::chrono;

constexpr std::array<std::string_view, 12> kMonths = {
    "january", "february", "march",     "april",   "may",      "june",
    "july",    "august",   "september", "october", "november", "december"};

/// Scans text from left to right. After the first mismatch, `is_good` stays false.
class DateScanner {
 public:
  explicit DateScanner(std::string_view text) : rest_(text) {}

  bool is_good() const { return is_good_; }
  bool is_at_end() const { return rest_.empty(); }
  void require(bool holds) { is_good_ = is_good_ && holds; }
  size_t digits_ahead() const { return std::ranges::find_if_not(rest_, is_digit) - rest_.begin(); }

  std::string_view digits(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  int number(size_t least, size_t most) {
    const size_t count = std::min(digits_ahead(), most);
    require(count >= least);
    int value = 0;
    for (const char digit : digits(count)) value = value * 10 + (digit - '0');
    return value;
  }

  /// Reads a year. A two-digit year follows POSIX's rule.
  int year() {
    if (digits_ahead() != 2) return number(4, 4);
    const int year = number(2, 2);
    return year + (year < 69 ? 2000 : 1900);
  }

  /// Consumes and returns the next character if it is in `marks`. Otherwise returns 0.
  char mark(std::string_view marks) {
    if (rest_.empty() || marks.find(rest_[0]) == std::string_view::npos) return 0;
    return digits(1)[0];
  }

  bool word(std::string_view word) {
    if (!is_word(rest_.substr(0, word.size()), word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  /// Consumes a month's name and returns its number from 1, or 0 if no name is next.
  int month() {
    for (size_t i = 0; i < kMonths.size(); ++i) {
      if (word(kMonths[i]) || word(kMonths[i].substr(0, 3))) return static_cast<int>(i) + 1;
    }
    return 0;
  }

 private:
  std::string_view rest_;
  bool is_good_ = true;
};

struct DateParts {
  int year = 0;
  int month = 0;
  int day = 0;
  /// Whether the month and the day may be the other way round.
  bool has_either_order = false;
};

DateParts scan_date(DateScanner& in) {
  DateParts date;
  if (in.digits_ahead() == 0) {
    date.month = in.month();
    in.require(in.mark(" -") != 0);
    date.day = in.number(1, 2);
    in.mark(",");
    in.require(in.mark(" -") != 0);
    date.year = in.year();
    return date;
  }
  const bool is_year_first = in.digits_ahead() == 4;
  const int first = in.number(1, is_year_first ? 4 : 2);
  const char mark = in.mark("-/. ");
  const int named = in.digits_ahead() == 0 ? in.month() : 0;
  const int second = named != 0 ? named : in.number(1, 2);
  in.require(mark != 0 && in.mark({&mark, 1}) != 0 && (named != 0 || mark != ' '));
  if (is_year_first) return {first, second, in.number(1, 2)};
  // Otherwise a version such as 1.2.10 would be a date.
  in.require(named != 0 || mark == '/' || in.digits_ahead() == 4);
  if (named != 0 || mark == '.') return {in.year(), second, first};
  return {in.year(), first, second, true};
}

struct TimeOfDay {
  /// Seconds since midnight in UTC, which may therefore fall outside the day.
  int seconds = 0;
  std::string_view fraction = {};
};

TimeOfDay scan_time(DateScanner& in) {
  int hours = in.number(1, 2);
  in.require(in.mark(":") != 0);
  const int minutes = in.number(2, 2);
  const int seconds = in.mark(":") != 0 ? in.number(2, 2) : 0;
  std::string_view fraction = in.mark(".,") != 0 ? in.digits(in.digits_ahead()) : "";
  while (take_suffix(fraction, "0")) {
  }
  in.mark(" ");
  if (const bool is_pm = in.word("pm"); is_pm || in.word("am")) {
    in.require(hours >= 1 && hours <= 12);
    hours = hours % 12 + (is_pm ? 12 : 0);
    in.mark(" ");
  }
  in.require(hours < 24 && minutes < 60 && seconds < 60);
  if (!in.word("z") && !in.word("utc")) in.word("gmt");
  int offset = 0;
  if (const char sign = in.mark("+-"); sign != 0) {
    offset = 60 * in.number(2, 2);
    in.mark(":");
    offset = (offset + in.number(0, 2)) * (sign == '-' ? -1 : 1);
  }
  return {(hours * 60 + minutes - offset) * 60 + seconds, fraction};
}

std::optional<chrono::sys_days> day_of(DateParts date, Notation& notation) {
  std::optional<Sign> sign;
  if (date.has_either_order && date.month != date.day) {
    sign = date.month > 12 ? kDayFirst : date.day > 12 ? kMonthFirst : kAmbiguousDate;
    if (sign == kDayFirst || (sign == kAmbiguousDate && notation.first_in_date == 'd'))
      std::swap(date.month, date.day);
  }
  const chrono::year_month_day day = chrono::year(date.year) / date.month / date.day;
  if (!day.ok() || date.year == 0) return std::nullopt;
  if (sign) ++notation.signs[*sign];
  if (sign == kAmbiguousDate && notation.first_in_date == 0) return std::nullopt;
  return day;
}

void append_padded(std::string& text, std::string_view before, int64_t number, size_t digits) {
  const std::string plain = std::to_string(number);
  text.append(before).append(digits - std::min(digits, plain.size()), '0').append(plain);
}

void append_time(std::string& iso, int64_t seconds, std::string_view fraction) {
  append_padded(iso, iso.empty() ? "" : " ", seconds / 3600, 2);
  append_padded(iso, ":", seconds / 60 % 60, 2);
  append_padded(iso, ":", seconds % 60, 2);
  if (!fraction.empty()) iso.append(".").append(fraction);
}

}  // namespace

bool to_iso_date(std::string_view text, Notation& notation, std::string& iso) {
  constexpr int kDay = 24 * 3600;
  if (text.size() < 4) return false;
  iso.clear();
  DateScanner in(text);
  if (text[in.digits_ahead() == 1 ? 1 : 2] == ':') {
    const TimeOfDay time = scan_time(in);
    append_time(iso, (time.seconds % kDay + kDay) % kDay, time.fraction);
    return in.is_good() && in.is_at_end();
  }
  const DateParts parts = scan_date(in);
  TimeOfDay time;
  if (in.is_good() && !in.is_at_end()) {
    in.mark(",");
    in.require(in.mark("T ") != 0);
    time = scan_time(in);
  }
  const auto day = in.is_good() && in.is_at_end() ? day_of(parts, notation) : std::nullopt;
  if (!day) return false;
  const chrono::sys_seconds moment = *day + chrono::seconds(time.seconds);
  const auto midnight = chrono::floor<chrono::days>(moment);
  const chrono::year_month_day date(midnight);
  append_padded(iso, "", static_cast<int>(date.year()), 4);
  append_padded(iso, "-", static_cast<unsigned>(date.month()), 2);
  append_padded(iso, "-", static_cast<unsigned>(date.day()), 2);
  if (moment != midnight || !time.fraction.empty())
    append_time(iso, (moment - midnight).count(), time.fraction);
  return true;
}

}  // namespace tugline
