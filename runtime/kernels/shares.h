#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

/// The ops by which a rank finds its share of a tensor that all ranks have.
namespace tugline {

/// For the rows from `begin` up to `end` of a table of `count`: each id's index among them, and
/// whether it is another rank's, with one more dimension. Throws if an id is in no rank's rows.
std::tuple<at::Tensor, at::Tensor> own_ids(const at::Tensor& ids, int64_t begin, int64_t end,
                                           int64_t count);

/// Of every `period` indices of `dim`, the ranges whose begins and ends are `bounds`. It is a copy,
/// whose dimensions lie in memory in the order of the whole's.
at::Tensor take_share(const at::Tensor& whole, int64_t dim, int64_t period,
                      c10::IntArrayRef bounds);

}  // namespace tugline
