#include "runtime/data/text_formats.h"

#include <algorithm>
#include <bit>
#include <boost/unordered/unordered_flat_map.hpp>
#include <charconv>
#include <cmath>
#include <cstring>

#include "runtime/base/text.h"

namespace tugline {
namespace {

/// The words of a line.
class Words {
 public:
  explicit Words(std::string_view line) : at_(line.data()), end_(at_ + line.size()) {}

  /// Returns the next word, or an empty one at the end of the line.
  std::string_view next() {
    const char* const begin = skip_blanks();
    skip_to(blanks_in);
    return {begin, at_};
  }

  /// Returns the next word, and how many digits it begins with.
  std::pair<std::string_view, size_t> next_with_digits() {
    const char* const begin = skip_blanks();
    skip_to(non_digits_in);
    const size_t digits = at_ - begin;
    if (at_ != end_ && !is_blank(*at_)) skip_to(blanks_in);
    return {{begin, at_}, digits};
  }

 private:
  static_assert(std::endian::native == std::endian::little);
  static constexpr uint64_t kEachByte = 0x0101010101010101;

  // These set the top bit of the first such byte, and of none before it.
  static uint64_t blanks_in(uint64_t bytes) {
    return (bytes - kEachByte * (' ' + 1)) & ~bytes & (kEachByte * 0x80);
  }
  static uint64_t non_digits_in(uint64_t bytes) {
    return (((bytes ^ (kEachByte * '0')) + kEachByte * (0x80 - 10)) | bytes) & (kEachByte * 0x80);
  }

  const char* skip_blanks() {
    while (at_ != end_ && is_blank(*at_)) ++at_;
    return at_;
  }

  /// Eight bytes at a time: a loop over bytes mispredicts the end of almost every word.
  [[gnu::always_inline]] void skip_to(uint64_t (*stops_in)(uint64_t)) {
    for (uint64_t bytes = 0; end_ - at_ >= 8; at_ += 8) {
      std::memcpy(&bytes, at_, 8);
      if (const uint64_t stops = stops_in(bytes); stops != 0) {
        at_ += std::countr_zero(stops) / 8;
        return;
      }
    }
    while (at_ != end_ && (stops_in(static_cast<unsigned char>(*at_)) & 0x80) == 0) ++at_;
  }

  const char* at_;
  const char* end_;
};

template <class ParseLine>
ParsedRows parse_lines(std::string_view text, const RowRules& rules, const ParseLine& parse_line) {
  RowBuilder builder(rules, count_lines(text) + 1);
  for (size_t number = 0; !text.empty(); ++number) {
    const size_t length = std::min(text.find('\n'), text.size());
    const std::string_view line = trimmed(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
    if (line.empty() || line.front() == '#') continue;
    builder.add_row(number, [&] { parse_line(Words(line), builder); });
  }
  return std::move(builder).finish();
}

using ColumnsByName = boost::unordered_flat_map<std::string_view, size_t>;

ColumnsByName columns_by_name(const RowRules& rules, size_t first) {
  ColumnsByName columns;
  for (size_t i = first; i < rules.columns.size(); ++i) columns.emplace(rules.columns[i].name, i);
  return columns;
}

std::pair<std::string_view, std::string_view> split_pair(std::string_view word, const char* form,
                                                         RowBuilder& builder) {
  const size_t colon = word.find(':');
  if (colon == 0 || colon == std::string_view::npos) {
    builder.enter_named(std::nullopt);
    throw BadCell{cat(in_quotes(word), " is not of the form ", form)};
  }
  return {word.substr(0, colon), word.substr(colon + 1)};
}

bool parse_uint64(std::string_view word, uint64_t& number) {
  const char* const end = word.data() + word.size();
  const auto result = std::from_chars(word.data(), end, number);
  return result.ec == std::errc() && result.ptr == end;
}

constexpr size_t kLibsvmLabel = 0;
constexpr size_t kLibsvmFeatures = 1;

/// Consumes the label, which rows for prediction may lack. Returns the first word after it.
std::string_view take_label(Words& words, RowBuilder& builder) {
  const std::string_view word = words.next();
  if (word.find(':') != std::string_view::npos) return word;
  builder.add_text(kLibsvmLabel, word);
  return words.next();
}

void add_libsvm_feature(std::string_view index, std::string_view value, RowBuilder& builder) {
  builder.enter_named(index);
  if (!is_digits(index)) throw BadCell{cat("the index ", in_quotes(index), " is not a number")};
  Notation notation;
  const double number = value == "1" ? 1 : number_of(value, notation);
  if (number == 1) return builder.add_text(kLibsvmFeatures, index);
  if (number == 0 || std::isnan(number)) return;
  if (!builder.has_warning()) {
    builder.warn(cat("the value ", in_quotes(value), " is neither 0 nor 1, so each value of this ",
                     "index is a category of its own; list the indices of quantities in `dense`"));
  }
  NumberText buffer;
  const char* const end = std::to_chars(buffer.begin(), buffer.end(), number).ptr;
  builder.add_text(kLibsvmFeatures,
                   std::string(index).append(":").append(buffer.data(), end - buffer.data()));
}

void add_multislot_group(Words& words, size_t column, bool holds_keys, RowBuilder& builder) {
  builder.enter(column);
  const std::string_view first = words.next();
  if (first.empty()) throw BadCell{"the line ends before this slot"};
  uint64_t count = 0;
  if (first == "1") {
    count = 1;
  } else if (!parse_uint64(first, count)) {
    throw BadCell{cat("the count of values must be a whole number, not ", in_quotes(first))};
  }
  for (uint64_t done = 0, key = 0; done < count; ++done) {
    const auto [value, digits] = words.next_with_digits();
    if (value.empty()) throw BadCell{cat("the line ends after ", done, " of ", count, " values")};
    // Only a number of twenty digits or more can be too large.
    if (holds_keys && (digits < value.size() || (digits >= 20 && !parse_uint64(value, key)))) {
      throw BadCell{cat(in_quotes(value), " is not a whole number from 0 to 2^64 - 1; ",
                        "list a slot of floats in `dense`, and one of text in `ignore`")};
    }
    builder.add_text(column, value);
  }
}

}  // namespace

size_t count_lines(std::string_view text) {
  size_t lines = 0;
  for (size_t at = text.find('\n'); at != std::string_view::npos; at = text.find('\n', at + 1))
    ++lines;
  return lines;
}

ParsedRows parse_libsvm(std::string_view text, const RowRules& rules) {
  const ColumnsByName named = columns_by_name(rules, kLibsvmFeatures + 1);
  return parse_lines(text, rules, [&](Words words, RowBuilder& builder) {
    std::string_view word = take_label(words, builder);
    for (; !word.empty() && word.front() != '#'; word = words.next()) {
      const auto [index, value] = split_pair(word, "index:value", builder);
      if (value.empty()) {
        builder.enter_named(index);
        throw BadCell{"the value is missing"};
      }
      if (const auto found = named.empty() ? named.end() : named.find(index);
          found != named.end()) {
        builder.add_text(found->second, value);
      } else if (index != "qid") {
        add_libsvm_feature(index, value, builder);
      }
    }
  });
}

ParsedRows parse_libffm(std::string_view text, const RowRules& rules) {
  const ColumnsByName named = columns_by_name(rules, kLibsvmLabel + 1);
  return parse_lines(text, rules, [&](Words words, RowBuilder& builder) {
    for (std::string_view word = take_label(words, builder); !word.empty(); word = words.next()) {
      const auto [field, pair] = split_pair(word, "field:index:value", builder);
      const auto [index, value] = split_pair(pair, "index:value", builder);
      const auto found = named.find(field);
      if (found == named.end()) {
        builder.enter_named(field);
        if (!builder.has_warning()) builder.warn("this field is ignored");
      } else {
        builder.add_pair(found->second, index, value);
      }
    }
  });
}

ParsedRows parse_multislot(std::string_view text, const RowRules& rules) {
  return parse_lines(text, rules, [&](Words words, RowBuilder& builder) {
    for (size_t column = 0; column < rules.columns.size(); ++column)
      add_multislot_group(words, column, rules.columns[column].slot >= 0, builder);
    if (const std::string_view more = words.next(); !more.empty())
      throw BadCell{cat(in_quotes(more), " follows the last slot that `columns` names")};
  });
}

ParsedRows parse_slots(std::string_view text, const RowRules& rules) {
  const ColumnsByName named = columns_by_name(rules, 0);
  // Lines mostly name their slots in one order, so first try the slot that came next last time.
  const size_t none = rules.columns.size();
  std::vector<size_t> successors(none + 1, none);
  const auto is_of = [&](std::string_view word, size_t column) {
    if (column == none) return false;
    const std::string& name = rules.columns[column].name;
    if (word.size() <= name.size() || word[name.size()] != ':') return false;
    // Criteo's names are so short that a call of memcmp would be most of the cost.
    if (name.size() == 1 || name.size() == 2)
      return word[0] == name[0] && word[name.size() - 1] == name.back();
    return word.starts_with(name);
  };
  return parse_lines(text, rules, [&](Words words, RowBuilder& builder) {
    size_t last = none;
    for (std::string_view word = words.next(); !word.empty(); word = words.next()) {
      size_t& column = successors[last];
      if (!is_of(word, column)) {
        const std::string_view name = split_pair(word, "slot:value", builder).first;
        const auto found = named.find(name);
        if (found == named.end()) {
          builder.enter_named(name);
          if (!builder.has_warning()) builder.warn("this slot is ignored");
          continue;
        }
        column = found->second;
      }
      builder.add_text(column, word.substr(rules.columns[column].name.size() + 1));
      last = column;
    }
  });
}

}  // namespace tugline
