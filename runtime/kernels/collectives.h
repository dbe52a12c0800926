#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "messages/cluster.pb.h"
#include "runtime/collective/communicator.h"

/// The ops by which the ranks that share a stage combine their shards.
namespace tugline {

/// While it lives, this thread's collective ops use `group`, which may be null if there are none.
class CollectiveScope {
 public:
  explicit CollectiveScope(Communicator* group);
  CollectiveScope(const CollectiveScope&) = delete;
  CollectiveScope& operator=(const CollectiveScope&) = delete;
  ~CollectiveScope();

  /// How many collectives have begun, and how many have ended.
  int64_t begun = 0;
  int64_t ended = 0;
  /// Set if a collective has failed because a rank is lost. The executor's error does not name it.
  std::optional<pb::Failure> loss;
  Communicator* const group;
};

/// Returns the sum of the ranks' tensors, with this one's strides if it is dense.
at::Tensor all_reduce(const at::Tensor& shard);

/// Returns the ranks' tensors concatenated on `dim`, in which they have `sizes`.
at::Tensor all_gather(const at::Tensor& shard, int64_t dim, c10::IntArrayRef sizes);

/// Returns the ranks' tensors, which have equal sizes, stacked on a new dim 0.
at::Tensor stack_of_ranks(const at::Tensor& own);

/// Gives the tensors, which are dense, the values that they have on the group's first rank.
void broadcast_from_first(at::TensorList tensors);

/// Undoes `take_shard`. `bounds` has those of each rank in turn, and `order` is as for `pad_shard`.
at::Tensor join_shards(const at::Tensor& shard, int64_t dim, int64_t period,
                       c10::IntArrayRef bounds, c10::IntArrayRef order);

}  // namespace tugline
