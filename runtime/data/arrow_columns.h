#pragma once

#include <span>
#include <string_view>

#include "runtime/data/row_builder.h"

namespace tugline {

/// A view of Arrow's buffers for one column. Nulls have become empty text, NaN or empty lists.
struct ArrowColumn {
  /// The offset of each row's values, and the end of the last. Empty if each row has one value.
  std::span<const int64_t> lists = {};
  /// The offset of each value in `bytes`, and the end of the last. Empty for `floats`.
  std::span<const int64_t> offsets = {};
  std::string_view bytes = {};
  std::span<const double> floats = {};
  /// Whether the floats were stored in 32 bits.
  bool is_single = false;
};

/// `columns` match those of `rules`. With `is_csv` and a label, a row of empty cells is skipped.
ParsedRows parse_columns(std::span<const ArrowColumn> columns, size_t rows, bool is_csv,
                         const RowRules& rules);

}  // namespace tugline
