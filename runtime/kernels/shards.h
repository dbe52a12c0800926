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

/// Returns a tensor of which `shard` is that shard, with zeros in place of the other ranks'.
/// `order` lists its dimensions from the outermost in memory to the innermost.
at::Tensor pad_shard(const at::Tensor& shard, int64_t dim, int64_t period, c10::IntArrayRef bounds,
                     c10::IntArrayRef order);

/// Returns the total length of the ranges.
int64_t length_of(c10::IntArrayRef bounds);
/// Returns an uninitialised tensor like `shard`, but with `size` on `dim`.
at::Tensor empty_whole(const at::Tensor& shard, int64_t dim, int64_t size, c10::IntArrayRef order);
/// Copies a shard to where `take_shard` would take it from.
void put_shard(const at::Tensor& whole, const at::Tensor& shard, int64_t dim, int64_t period,
               c10::IntArrayRef bounds);

}  // namespace tugline
