#include "runtime/data/arrow_columns.h"

#include <algorithm>

namespace tugline {
namespace {

std::string_view text_at(const ArrowColumn& column, size_t index, bool is_csv) {
  const int64_t begin = column.offsets[index];
  const std::string_view raw = column.bytes.substr(begin, column.offsets[index + 1] - begin);
  const std::string_view text = trimmed(raw);
  // After ", " Arrow treats quotes as part of the value.
  const bool is_quoted =
      is_csv && raw.starts_with(' ') && text.size() >= 2 && text[0] == '"' && text.back() == '"';
  return is_quoted ? trimmed(text.substr(1, text.size() - 2)) : text;
}

}  // namespace

ParsedRows parse_columns(std::span<const ArrowColumn> columns, size_t rows, bool is_csv,
                         const RowRules& rules) {
  RowBuilder builder(rules, rows);
  const bool skips_empty = is_csv && std::ranges::any_of(rules.columns, &ColumnRule::is_label);
  for (size_t row = 0; row < rows; ++row) {
    const auto is_empty = [&](const ArrowColumn& column) {
      return text_at(column, row, true).empty();
    };
    if (skips_empty && std::ranges::all_of(columns, is_empty)) continue;
    builder.add_row(row, [&] {
      for (size_t place = 0; place < columns.size(); ++place) {
        const ArrowColumn& column = columns[place];
        const size_t begin = column.lists.empty() ? row : column.lists[row];
        const size_t end = column.lists.empty() ? row + 1 : column.lists[row + 1];
        for (size_t index = begin; index < end; ++index) {
          if (column.offsets.empty()) {
            builder.add_float(place, column.floats[index], column.is_single);
          } else {
            builder.add_text(place, text_at(column, index, is_csv));
          }
        }
      }
    });
  }
  return std::move(builder).finish();
}

}  // namespace tugline
