#include "runtime/kernels/collectives.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <map>

#include "runtime/base/error.h"
#include "runtime/kernels/shards.h"

namespace tugline {
namespace {

thread_local CollectiveScope* current_scope = nullptr;

CollectiveScope& scope_with_group() {
  TUGLINE_CHECK(current_scope != nullptr && current_scope->group != nullptr,
                "a collective has no group");
  return *current_scope;
}

template <class Work>
void communicate(const Work& work) {
  CollectiveScope* const current = &scope_with_group();
  ++current->begun;
  try {
    work(*current->group);
  } catch (const Error& error) {
    if (error.failure().fatal()) current->loss = error.failure();
    throw;
  }
  ++current->ended;
}

/// Returns each rank's tensor, which has its entry of `sizes` on `dim`.
std::vector<at::Tensor> shards_of_ranks(const at::Tensor& shard, int64_t dim,
                                        c10::IntArrayRef sizes) {
  std::vector<int64_t> widest = shard.sizes().vec();
  widest.at(dim) = *std::ranges::max_element(sizes);
  at::Tensor padded = shard;
  if (shard.size(dim) < widest[dim]) {
    padded = shard.new_zeros(widest);
    padded.narrow(dim, 0, shard.size(dim)).copy_(shard);
  }
  std::vector<at::Tensor> shards = stack_of_ranks(padded).unbind();
  for (size_t rank = 0; rank < shards.size(); ++rank)
    shards[rank] = shards[rank].narrow(dim, 0, sizes.at(rank));
  return shards;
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

at::Tensor stack_of_ranks(const at::Tensor& own) {
  const at::Tensor sent = own.resolve_conj().resolve_neg().contiguous();
  at::Tensor all;
  communicate([&](Communicator& group) { all = group.all_gather(sent); });
  return all;
}

at::Tensor all_gather(const at::Tensor& shard, int64_t dim, c10::IntArrayRef sizes) {
  return at::cat(shards_of_ranks(shard, dim, sizes), dim);
}

void broadcast_from_first(at::TensorList tensors) {
  // Smaller tensors are copied into one buffer for each dtype.
  constexpr size_t kBytesSentInPlace = size_t{256} << 10;
  const auto send = [](const at::Tensor& flat) {
    communicate([&](Communicator& group) { group.broadcast(flat, 0); });
  };
  std::map<std::pair<at::ScalarType, bool>, std::vector<at::Tensor>> small;
  for (const at::Tensor& tensor : tensors) {
    TUGLINE_CHECK(tensor.is_non_overlapping_and_dense(), "a tensor to broadcast has gaps");
    const at::Tensor flat = tensor.as_strided({tensor.numel()}, {1});
    if (flat.nbytes() >= kBytesSentInPlace) {
      send(flat);
    } else if (flat.numel() > 0) {
      small[{flat.scalar_type(), flat.is_cpu()}].push_back(flat);
    }
  }
  for (const auto& [kind, parts] : small) {
    const at::Tensor all = at::cat(parts);
    send(all);
    if (scope_with_group().group->rank() == 0) continue;
    std::vector<int64_t> sizes(parts.size());
    std::ranges::transform(parts, sizes.begin(), &at::Tensor::numel);
    at::_foreach_copy_(parts, all.split_with_sizes(sizes));
  }
}

at::Tensor join_shards(const at::Tensor& shard, int64_t dim, int64_t period,
                       c10::IntArrayRef bounds, c10::IntArrayRef order) {
  const Communicator& group = *scope_with_group().group;
  const auto bounds_of = [&, count = bounds.size() / group.size()](size_t rank) {
    return bounds.slice(rank * count, count);
  };
  const int64_t repeats = shard.size(dim) / length_of(bounds_of(group.rank()));
  std::vector<int64_t> sizes(group.size());
  for (size_t rank = 0; rank < sizes.size(); ++rank)
    sizes[rank] = repeats * length_of(bounds_of(rank));
  const std::vector<at::Tensor> shards = shards_of_ranks(shard, dim, sizes);
  at::Tensor whole = empty_whole(shard, dim, repeats * period, order);
  for (size_t rank = 0; rank < shards.size(); ++rank)
    put_shard(whole, shards[rank], dim, period, bounds_of(rank));
  return whole;
}

}  // namespace tugline
