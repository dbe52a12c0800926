#include "runtime/data/row_builder.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
#include <utility>

#include "runtime/base/text.h"

namespace tugline {
namespace {

std::string list_of_labels(const std::vector<std::string>& labels) {
  std::string text;
  for (const std::string& label : labels) text += (text.empty() ? "" : ", ") + in_quotes(label);
  return text;
}

}  // namespace

RowBuilder::RowBuilder(const RowRules& rules, size_t rows)
    : rules_(rules), states_(rules.columns.size()) {
  Examples& examples = parsed_.examples;
  for (const size_t column : rules.kept) states_[column].is_kept = true;
  for (size_t column = 0; column < rules.columns.size(); ++column) {
    const ColumnRule& rule = rules.columns[column];
    ColumnState& state = states_[column];
    state.seed = seed_of_slot(rule.name);
    state.notation = rule.notation;
    const bool is_numeric = rule.dense_width > 0 || rule.is_weight;
    const bool is_plain = !state.is_kept && !rule.is_label && rule.separator.empty();
    state.is_only_keys = is_plain && rule.slot >= 0 && !is_numeric;
    state.is_only_numbers = is_plain && rule.slot < 0 && is_numeric;
    if (rule.is_label) label_column_ = column;
    if (rule.is_weight) weight_column_ = column;
    if (rule.dense_width > 0) dense_columns_.push_back(column);
    examples.slots = std::max(examples.slots, rule.slot + 1);
    examples.dense_width = std::max(examples.dense_width, rule.dense_at + rule.dense_width);
  }
  dense_.resize(examples.dense_width);
  slot_sizes_.resize(examples.slots);
  // The reservation is capped, because the rows may all be empty.
  constexpr size_t kMostReserved = 1 << 19;
  examples.offsets.reserve(std::min(rows * examples.slots, kMostReserved) + 1);
  examples.keys.reserve(std::min(rows * examples.slots, kMostReserved));
  examples.dense.reserve(std::min(rows * examples.dense_width, kMostReserved));
}

void RowBuilder::keep(size_t column, std::string_view text) {
  ColumnState& state = states_[column];
  if (!state.is_kept) return;
  if (!state.kept_text.empty()) state.kept_text += rules_.item_separator;
  state.kept_text += text;
}

void RowBuilder::add_to_any_column(size_t column, std::string_view text) {
  keep(column, text);
  const ColumnRule& rule = rules_.columns[column];
  if (rule.key_rule != KeyRule::kLiteral && is_in_brackets(text)) {
    split_bracketed(text, items_);
    // Such as [1|2].
    if (items_.size() == 1 && !rule.separator.empty()) split_at(items_[0], rule.separator, items_);
  } else if (!rule.separator.empty()) {
    split_at(text, rule.separator, items_);
  } else {
    return add_value(column, text);
  }
  for (const std::string_view item : items_) add_value(column, item);
}

void RowBuilder::add_pair(size_t column, std::string_view index, std::string_view number) {
  enter(column);
  if (states_[column].is_kept) keep(column, std::string(index).append(":").append(number));
  const double value = number_at(column, number);
  const ColumnRule& rule = rules_.columns[column];
  if (rule.slot >= 0 && value != 0) add_key(column, index);
  if (rule.dense_width > 0 || rule.is_weight) add_number(column, value);
}

void RowBuilder::add_float(size_t column, double number, bool is_single) {
  enter(column);
  const ColumnRule& rule = rules_.columns[column];
  if (rule.slot < 0 && !rule.is_label && !states_[column].is_kept)
    return add_number(column, std::isinf(number) ? std::nan("") : number);
  NumberText buffer;
  // A value that makes no key need not be exact.
  const std::string_view text =
      rule.slot < 0 && std::abs(number) >= 0x1p24
          ? std::string_view(buffer.data(), std::to_chars(buffer.begin(), buffer.end(), number).ptr)
          : text_of(number, is_single, buffer);
  // We formatted this text ourselves, so it is no evidence of the column's notation.
  Notation& notation = states_[column].notation;
  const Notation of_text = std::exchange(notation, {});
  keep(column, text);
  add_value(column, text);
  notation = of_text;
}

void RowBuilder::add_value(size_t column, std::string_view value) {
  const ColumnRule& rule = rules_.columns[column];
  if (rule.slot >= 0) add_key(column, value);
  if (rule.dense_width > 0 || rule.is_weight) add_number(column, number_at(column, value));
  if (rule.is_label) set_label(value);
}

void RowBuilder::add_key(size_t column, std::string_view value) {
  const ColumnRule& rule = rules_.columns[column];
  value = canonical(value, rule.key_rule, states_[column].notation, buffer_);
  if (value.empty() || (rules_.zero_is_padding && value == "0")) return;
  keys_.push_back(key_of(states_[column].seed, value));
  slots_of_keys_.push_back(rule.slot);
  ++slot_sizes_[rule.slot];
}

void RowBuilder::add_number(size_t column, double number) {
  if (std::abs(number) > std::numeric_limits<float>::max())
    throw BadCell{cat(number, " is too large for a 32-bit float")};
  const ColumnRule& rule = rules_.columns[column];
  if (const int index = states_[column].numbers++; index < rule.dense_width)
    dense_[rule.dense_at + index] = static_cast<float>(number);
  if (!rule.is_weight || std::isnan(number)) return;
  if (number < 0) throw BadCell{cat("the weight ", number, " is negative")};
  if (weight_) throw BadCell{"the row has more than one weight"};
  weight_ = static_cast<float>(number);
}

void RowBuilder::set_label(std::string_view value) {
  if (value.empty()) return;
  if (label_) throw BadCell{"the row has more than one label"};
  const std::string_view label = canonical_label(value, buffer_);
  if (std::ranges::find(rules_.negative, label) != rules_.negative.end()) {
    label_ = 0;
  } else if (std::ranges::find(rules_.positive, label) != rules_.positive.end()) {
    label_ = 1;
  } else {
    throw BadCell{cat("the label ", in_quotes(value), " is neither positive (",
                      list_of_labels(rules_.positive), ") nor negative (",
                      list_of_labels(rules_.negative), "); list it in `positive` or `negative`")};
  }
}

void RowBuilder::begin_row(size_t row) {
  row_ = row;
  place_.reset();
  label_.reset();
  weight_.reset();
  keys_.clear();
  slots_of_keys_.clear();
  std::ranges::fill(slot_sizes_, 0);
  std::ranges::fill(dense_, rules_.absent_is_zero ? 0 : std::numeric_limits<float>::quiet_NaN());
  for (const size_t column : dense_columns_) states_[column].numbers = 0;
  if (weight_column_) states_[*weight_column_].numbers = 0;
  for (const size_t column : rules_.kept) states_[column].kept_text.clear();
}

void RowBuilder::check_complete() {
  if (label_column_ && !label_) {
    enter(*label_column_);
    throw BadCell{"the label is missing"};
  }
  if (weight_column_ && !weight_) {
    enter(*weight_column_);
    throw BadCell{"the weight is missing"};
  }
  for (const size_t column : dense_columns_) {
    const int found = states_[column].numbers;
    const int width = rules_.columns[column].dense_width;
    if (found == 0 || found == width) continue;
    enter(column);
    throw BadCell{cat("the count of its numbers is ", found, ", and in other rows ", width)};
  }
}

void RowBuilder::end_row() {
  check_complete();
  Examples& examples = parsed_.examples;
  examples.labels.push_back(label_.value_or(0));
  if (weight_) examples.weights.push_back(*weight_);
  examples.dense.insert(examples.dense.end(), dense_.begin(), dense_.end());
  append_keys();
  if (!rules_.kept.empty()) append_id();
}

void RowBuilder::append_keys() {
  Examples& examples = parsed_.examples;
  // A counting sort by slot, in which each size becomes the place of the slot's next key.
  uint32_t end = examples.offsets.back();
  for (uint32_t& size : slot_sizes_) end += std::exchange(size, end);
  examples.keys.resize(end);
  for (size_t i = 0; i < keys_.size(); ++i)
    examples.keys[slot_sizes_[slots_of_keys_[i]]++] = keys_[i];
  examples.offsets.insert(examples.offsets.end(), slot_sizes_.begin(), slot_sizes_.end());
}

void RowBuilder::append_id() {
  std::string id;
  for (const size_t column : rules_.kept) id.append(states_[column].kept_text).push_back('\x1f');
  id.pop_back();
  parsed_.examples.ids.push_back(std::move(id));
}

void RowBuilder::drop_row(BadCell bad) {
  if (parsed_.bad_rows++ > 0 && (parsed_.is_fatal || !bad.is_fatal)) return;
  parsed_.first_fault = remark(std::move(bad.cause));
  parsed_.is_fatal = bad.is_fatal;
}

ParsedRows RowBuilder::finish() && {
  for (const ColumnState& state : states_) {
    const auto& signs = state.notation.signs;
    parsed_.signs.insert(parsed_.signs.end(), signs.begin(), signs.end());
  }
  return std::move(parsed_);
}

Diagnostic RowBuilder::remark(std::string text) const {
  return {row_, std::optional<std::string>(place_), std::move(text)};
}

}  // namespace tugline
