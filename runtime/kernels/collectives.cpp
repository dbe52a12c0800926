#include "runtime/kernels/collectives.h"

#include <ATen/ops/cat.h>

#include <algorithm>

#include "runtime/base/error.h"

namespace tugline {
namespace {

thread_local ThreadsGroup* this_threads_group = nullptr;

template <class Work>
void communicate(const Work& work) {
  ThreadsGroup* const current = this_threads_group;
  TUGLINE_CHECK(current != nullptr && current->group != nullptr, "a collective has no group");
  ++current->begun;
  work(*current->group);
  ++current->ended;
}

/// A ring takes several hops, and for a token's few numbers each costs more than all the bytes do.
void add_up(Communicator& group, const at::Tensor& flat) {
  constexpr size_t kBytesWorthARing = size_t{256} << 10;
  if (flat.nbytes() * group.size() > kBytesWorthARing) return group.all_reduce(flat);
  const std::vector<int64_t> one_each(group.size(), 1);
  const at::Tensor shares = group.all_to_all(flat.repeat({group.size(), 1}), one_each, one_each);
  flat.copy_(shares[0]);
  for (int rank = 1; rank < group.size(); ++rank) flat.add_(shares[rank]);
}

}  // namespace

ThreadsGroup::ThreadsGroup(Communicator* group) : group(group) { this_threads_group = this; }
ThreadsGroup::~ThreadsGroup() { this_threads_group = nullptr; }

at::Tensor all_reduce(const at::Tensor& share) {
  // Each rank has rounded its share already; the sum is rounded only once more.
  const bool is_narrow = at::isReducedFloatingType(share.scalar_type());
  const at::Tensor sum = is_narrow ? share.to(at::kFloat) : share.clone();
  communicate([&](Communicator& group) { add_up(group, sum.as_strided({sum.numel()}, {1})); });
  return sum.to(share.scalar_type());
}

at::Tensor all_gather(const at::Tensor& share, int64_t dim, c10::IntArrayRef sizes) {
  std::vector<int64_t> widest = share.sizes().vec();
  widest.at(dim) = *std::ranges::max_element(sizes);
  const at::Tensor padded = share.new_empty(widest);
  padded.narrow(dim, 0, share.size(dim)).copy_(share);
  padded.slice(dim, share.size(dim)).zero_();
  std::vector<at::Tensor> shares;
  communicate([&](Communicator& group) { shares = group.all_gather(padded).unbind(); });
  for (size_t rank = 0; rank < shares.size(); ++rank)
    shares[rank] = shares[rank].narrow(dim, 0, sizes.at(rank));
  return at::cat(shares, dim);
}

}  // namespace tugline
