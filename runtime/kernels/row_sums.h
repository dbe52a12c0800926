#pragma once

#include <ATen/core/Tensor.h>

/// The rows may be float32 or have 16 bits.
namespace tugline {

/// Adds all the rows of a matrix to the float32 `sum`, which has the size of one row.
void add_all_rows(const at::Tensor& sum, const at::Tensor& rows);

/// Adds each row to the row of a float32 table that its index names, unless that is `padding`.
void add_to_rows(const at::Tensor& table, const at::Tensor& rows, const at::Tensor& indices,
                 int64_t padding);

}  // namespace tugline
