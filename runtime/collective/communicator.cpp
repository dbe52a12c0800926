#include "runtime/collective/communicator.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <numeric>

namespace tugline {
namespace {

std::vector<int64_t> lengths_of(at::TensorList tensors) {
  std::vector<int64_t> lengths(tensors.size());
  std::ranges::transform(tensors, lengths.begin(), &at::Tensor::numel);
  return lengths;
}

/// Returns how many elements each rank's tensors have.
std::vector<int64_t> totals_of(const Communicator::Shards& shards) {
  std::vector<int64_t> totals;
  totals.reserve(shards.size());
  for (const std::vector<at::Tensor>& shard : shards) {
    const std::vector<int64_t> lengths = lengths_of(shard);
    totals.push_back(std::reduce(lengths.begin(), lengths.end()));
  }
  return totals;
}

}  // namespace

// A ring would send as many bytes, but each rank's sum would have another order.
void Communicator::reduce_scatter(const Shards& terms, at::TensorList sums) {
  std::vector<at::Tensor> all;
  for (const std::vector<at::Tensor>& shard : terms)
    all.insert(all.end(), shard.begin(), shard.end());
  const std::vector<int64_t> totals = totals_of(terms);
  const int64_t own = totals[rank()];
  const at::Tensor received =
      all_to_all(all.size() == 1 ? all[0] : at::cat(all), totals, std::vector(size(), own));
  for (int from = 0; from < size() && own > 0; ++from)
    at::_foreach_add_(sums, received.narrow(0, from * own, own).split_with_sizes(lengths_of(sums)));
}

void Communicator::all_gather_in_place(const Shards& shards) {
  const std::vector<int64_t> totals = totals_of(shards);
  const auto longest = std::ranges::max_element(totals);
  const at::Tensor& example = shards[longest - totals.begin()].at(0);
  auto pieces_of = [&](const at::Tensor& joined, int of) {
    return joined.narrow(0, 0, totals[of]).split_with_sizes(lengths_of(shards[of]));
  };
  auto packed = [&](int of, int64_t length) {
    at::Tensor joined = example.new_empty({length});
    if (of == rank() && totals[of] > 0) at::_foreach_copy_(pieces_of(joined, of), shards[of]);
    return joined;
  };
  // An all-gather pads every shard to the longest.
  const bool are_even = *longest * size() <= std::reduce(totals.begin(), totals.end()) * 3 / 2;
  const at::Tensor all = are_even ? all_gather(packed(rank(), *longest)) : at::Tensor();
  for (int of = 0; of < size(); ++of) {
    if (totals[of] == 0) continue;
    const at::Tensor joined = are_even ? all[of] : packed(of, totals[of]);
    if (!are_even) broadcast(joined, of);
    if (of != rank()) at::_foreach_copy_(shards[of], pieces_of(joined, of));
  }
}

}  // namespace tugline
