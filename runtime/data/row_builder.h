#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/data/cells.h"
#include "runtime/data/examples.h"
#include "runtime/data/keys.h"
#include "runtime/data/lists.h"
#include "runtime/data/numbers.h"

namespace tugline {

/// How one column of a file is used. It may have several uses, or none.
struct ColumnRule {
  std::string name;
  bool is_label = false;
  bool is_weight = false;
  /// The column's index among the slots, or -1.
  int slot = -1;
  /// How many numbers the column holds, and the index of the first in a row's dense values.
  int dense_width = 0;
  int dense_at = 0;
  /// The separator between the values of one cell, if there is one.
  std::string separator = {};
  KeyRule key_rule = KeyRule::kByValue;
  /// The initial notation, whose counts are zero.
  Notation notation = {};
};

struct RowRules {
  /// In the file's order. Together they cover each slot and each dense value exactly once.
  std::vector<ColumnRule> columns;
  /// The columns whose text makes a row's id.
  std::vector<size_t> kept = {};
  std::vector<std::string> positive = {};
  std::vector<std::string> negative = {};
  /// More words for a missing number.
  std::vector<std::string> missing = {};
  /// The separator between the items of a kept list.
  char item_separator = ' ';
  bool zero_is_padding = false;
  /// Whether a dense column that a row does not mention is 0, and not missing.
  bool absent_is_zero = false;
};

/// An error or a warning about a line or row, which counts from 0 within the parsed block.
struct Diagnostic {
  size_t row = 0;
  std::optional<std::string> column;
  std::string text;
};

struct ParsedRows {
  /// The good rows.
  Examples examples;
  size_t bad_rows = 0;
  /// A fatal error takes precedence over any other.
  std::optional<Diagnostic> first_fault;
  bool is_fatal = false;
  std::optional<Diagnostic> first_warning;
  /// For each column, the count of each `Sign`.
  std::vector<uint32_t> signs;
};

/// Turns cells into examples, for all file formats. `rules` must outlive it.
class RowBuilder {
 public:
  /// `rows` is an upper bound on the number of rows.
  RowBuilder(const RowRules& rules, size_t rows);

  /// `fill()` adds the row's cells, in any order. If anything throws `BadCell`, the row is
  /// counted as bad and leaves nothing behind.
  template <class Fill>
  void add_row(size_t row, const Fill& fill) {
    begin_row(row);
    try {
      fill();
      end_row();
    } catch (BadCell& bad) {
      drop_row(std::move(bad));
    }
  }

  /// `text` must be trimmed. Further calls for the same column append values.
  void add_text(size_t column, std::string_view text) {
    enter(column);
    const ColumnState& state = states_[column];
    if (is_in_brackets(text)) return add_to_any_column(column, text);
    if (state.is_only_keys) return add_key(column, text);
    if (state.is_only_numbers) return add_number(column, number_at(column, text));
    add_to_any_column(column, text);
  }
  /// Adds a libffm pair: a slot takes the index, and a dense column or the weight takes the number.
  void add_pair(size_t column, std::string_view index, std::string_view number);
  void add_float(size_t column, double number, bool is_single);

  /// Sets the column that later errors and warnings refer to.
  void enter(size_t column) { place_ = rules_.columns[column].name; }
  void enter_named(std::optional<std::string_view> name) { place_ = name; }
  bool has_warning() const { return parsed_.first_warning.has_value(); }
  void warn(std::string text) { parsed_.first_warning = remark(std::move(text)); }

  ParsedRows finish() &&;

 private:
  struct ColumnState {
    uint64_t seed = 0;
    bool is_kept = false;
    /// The two common cases: one use, and one value in a cell.
    bool is_only_keys = false;
    bool is_only_numbers = false;
    Notation notation;
    /// These two describe the current row.
    int numbers = 0;
    std::string kept_text;
  };

  void begin_row(size_t row);
  void end_row();
  void drop_row(BadCell bad);
  double number_at(size_t column, std::string_view text) {
    return number_of(text, states_[column].notation, rules_.missing);
  }
  void keep(size_t column, std::string_view text);
  void add_to_any_column(size_t column, std::string_view text);
  void add_value(size_t column, std::string_view value);
  void add_key(size_t column, std::string_view value);
  void add_number(size_t column, double number);
  void set_label(std::string_view value);
  void check_complete();
  void append_keys();
  void append_id();
  Diagnostic remark(std::string text) const;

  const RowRules& rules_;
  std::vector<ColumnState> states_;
  std::vector<size_t> dense_columns_;
  std::optional<size_t> label_column_;
  std::optional<size_t> weight_column_;
  ParsedRows parsed_;
  std::string buffer_;
  std::vector<std::string_view> items_;

  // The row that is being built.
  size_t row_ = 0;
  std::optional<std::string_view> place_;
  std::optional<float> label_;
  std::optional<float> weight_;
  std::vector<float> dense_;
  std::vector<uint64_t> keys_;
  std::vector<uint32_t> slots_of_keys_;
  std::vector<uint32_t> slot_sizes_;
};

}  // namespace tugline
