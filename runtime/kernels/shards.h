#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

/// The ops by which a rank takes its shard of a tensor that all ranks have.
namespace tugline {

/// This rank holds rows [`begin`, `end`) of an embedding of `count` rows. Returns each id's index
/// in that shard, and a mask of the ids that other ranks hold, with one more dimension. Throws if
/// an id is out of range.
std::tuple<at::Tensor, at::Tensor> local_ids(const at::Tensor& ids, int64_t begin, int64_t end,
                                             int64_t count);

/// Copies some ranges out of every `period` indices of `dim`. `bounds` lists their begins and ends.
/// The copy has the same order of dimensions in memory as `whole`.
at::Tensor take_shard(const at::Tensor& whole, int64_t dim, int64_t period,
                      c10::IntArrayRef bounds);

}  // namespace tugline
