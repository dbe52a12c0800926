#include "runtime/kernels/collectives.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "runtime/base/error.h"

namespace tugline {
namespace {

thread_local CollectiveScope* current_scope = nullptr;

template <class Work>
void communicate(const Work& work) {
  CollectiveScope* const current = current_scope;
  TUGLINE_CHECK(current != nullptr && current->group != nullptr, "a collective has no group");
  ++current->begun;
  try {
    work(*current->group);
  } catch (const Error& error) {
    if (error.failure().fatal()) current->loss = error.failure();
    throw;
  }
  ++current->ended;
}

}  // namespace

CollectiveScope::CollectiveScope(Communicator* group) : group(group) { current_scope = this; }
CollectiveScope::~CollectiveScope() { current_scope = nullptr; }

at::Tensor all_reduce(const at::Tensor& shard) {
  // Each rank has rounded its partial sum already; the sum is rounded only once more.
  const bool is_narrow = at::isReducedFloatingType(shard.scalar_type());
  const at::Tensor sum = is_narrow ? shard.to(at::kFloat) : shard.clone();
  communicate([&](Communicator& group) { group.all_reduce(sum.as_strided({sum.numel()}, {1})); });
  return sum.to(shard.scalar_type());
}

at::Tensor all_gather(const at::Tensor& shard, int64_t dim, c10::IntArrayRef sizes) {
  std::vector<int64_t> widest = shard.sizes().vec();
  widest.at(dim) = *std::ranges::max_element(sizes);
  const at::Tensor padded = shard.new_empty(widest);
  padded.narrow(dim, 0, shard.size(dim)).copy_(shard);
  padded.slice(dim, shard.size(dim)).zero_();
  std::vector<at::Tensor> shards;
  communicate([&](Communicator& group) { shards = group.all_gather(padded).unbind(); });
  for (size_t rank = 0; rank < shards.size(); ++rank)
    shards[rank] = shards[rank].narrow(dim, 0, sizes.at(rank));
  return at::cat(shards, dim);
}

}  // namespace tugline
