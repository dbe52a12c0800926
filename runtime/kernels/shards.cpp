#include "runtime/kernels/shards.h"

#include <ATen/ExpandUtils.h>

#include "runtime/base/error.h"

namespace tugline {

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
  const int64_t repeats = whole.size(dim) / period;
  int64_t kept = 0;
  for (size_t i = 0; i < bounds.size(); i += 2) kept += bounds[i + 1] - bounds[i];
  std::vector<int64_t> sizes = whole.sizes().vec();
  sizes.at(dim) = repeats * kept;
  at::Tensor shard =
      whole.new_empty_strided(sizes, at::infer_dense_strides(sizes, whole.strides()));

  const at::Tensor from = whole.unflatten(dim, {repeats, period});
  const at::Tensor to = shard.unflatten(dim, {repeats, kept});
  int64_t done = 0;
  for (size_t i = 0; i < bounds.size(); i += 2) {
    const int64_t length = bounds[i + 1] - bounds[i];
    to.narrow(dim + 1, done, length).copy_(from.narrow(dim + 1, bounds[i], length));
    done += length;
  }
  return shard;
}

}  // namespace tugline
