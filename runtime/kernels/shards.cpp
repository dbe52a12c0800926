#include "runtime/kernels/shards.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_permuted.h>

#include "runtime/base/error.h"

namespace tugline {
namespace {

/// Returns for each range a view of the whole tensor, and one of the same elements of the shard.
std::vector<std::pair<at::Tensor, at::Tensor>> matching_ranges(const at::Tensor& whole,
                                                               const at::Tensor& shard, int64_t dim,
                                                               int64_t period,
                                                               c10::IntArrayRef bounds) {
  const int64_t repeats = whole.size(dim) / period;
  const at::Tensor all = whole.unflatten(dim, {repeats, period});
  const at::Tensor own = shard.unflatten(dim, {repeats, length_of(bounds)});
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  int64_t done = 0;
  for (size_t i = 0; i < bounds.size(); i += 2) {
    const int64_t length = bounds[i + 1] - bounds[i];
    pairs.emplace_back(all.narrow(dim + 1, bounds[i], length), own.narrow(dim + 1, done, length));
    done += length;
  }
  return pairs;
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> local_ids(const at::Tensor& ids, int64_t begin, int64_t end,
                                             int64_t count) {
  at::Tensor own = ids.to(at::kLong, false, true, at::MemoryFormat::Contiguous);
  const at::Tensor is_foreign = own.new_empty(own.sizes(), at::kBool);
  auto* const id = own.mutable_data_ptr<int64_t>();
  auto* const flag = is_foreign.mutable_data_ptr<bool>();
  for (int64_t i = 0, size = own.numel(); i < size; ++i) {
    if (id[i] < 0 || id[i] >= count) {
      throw Error(pb::Failure::OP, "index out of range: the id ", id[i], " is not among the ",
                  count, " rows of the embedding");
    }
    flag[i] = id[i] < begin || id[i] >= end;
    id[i] = flag[i] ? 0 : id[i] - begin;
  }
  return {own.to(ids.scalar_type()), is_foreign.unsqueeze(-1)};
}

at::Tensor take_shard(const at::Tensor& whole, int64_t dim, int64_t period,
                      c10::IntArrayRef bounds) {
  if (whole.is_sparse()) return take_shard(whole.to_dense(), dim, period, bounds);
  std::vector<int64_t> sizes = whole.sizes().vec();
  sizes.at(dim) = whole.size(dim) / period * length_of(bounds);
  at::Tensor shard =
      whole.new_empty_strided(sizes, at::infer_dense_strides(sizes, whole.strides()));
  for (const auto& [of_whole, of_shard] : matching_ranges(whole, shard, dim, period, bounds))
    of_shard.copy_(of_whole);
  return shard;
}

at::Tensor pad_shard(const at::Tensor& shard, int64_t dim, int64_t period, c10::IntArrayRef bounds,
                     c10::IntArrayRef order) {
  at::Tensor whole = empty_whole(shard, dim, shard.size(dim) / length_of(bounds) * period, order);
  put_shard(whole.zero_(), shard, dim, period, bounds);
  return whole;
}

int64_t length_of(c10::IntArrayRef bounds) {
  int64_t length = 0;
  for (size_t i = 0; i < bounds.size(); i += 2) length += bounds[i + 1] - bounds[i];
  return length;
}

at::Tensor empty_whole(const at::Tensor& shard, int64_t dim, int64_t size, c10::IntArrayRef order) {
  std::vector<int64_t> sizes = shard.sizes().vec();
  sizes.at(dim) = size;
  return at::empty_permuted(sizes, order, shard.options());
}

void put_shard(const at::Tensor& whole, const at::Tensor& shard, int64_t dim, int64_t period,
               c10::IntArrayRef bounds) {
  for (const auto& [of_whole, of_shard] : matching_ranges(whole, shard, dim, period, bounds))
    of_whole.copy_(of_shard);
}

}  // namespace tugline
