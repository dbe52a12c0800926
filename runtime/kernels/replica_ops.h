#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

/// The ops by which replicas share their gradients and weights.
namespace tugline {

class BucketQueue;

/// The names of the mesh's axes in ops.
inline constexpr std::string_view kReplicaAxis = "replica";
inline constexpr std::string_view kTensorAxis = "tensor";

/// While it lives, this thread's ops on the replica axis use `queue`, which may be null.
class ReplicaScope {
 public:
  explicit ReplicaScope(BucketQueue* queue);
  ReplicaScope(const ReplicaScope&) = delete;
  ReplicaScope& operator=(const ReplicaScope&) = delete;
  ~ReplicaScope();
};

/// Starts to add this replica's rows of all replicas' gradients to `sum`, which is the state of
/// that name. The sum is complete before the step commits.
void reduce_scatter(const at::Tensor& sum, const at::Tensor& gradient, std::string_view name);

/// These fill and empty the storage of `whole`, so that its views outlast the time in between.
void gather_weight(const at::Tensor& whole, const at::Tensor& shard, std::string_view name);
void release_weight(const at::Tensor& whole);

/// Returns the 2-norms of tensors that are sharded on that axis, from those of this rank's shards.
/// A norm keeps its bits if all other shards are empty.
std::vector<at::Tensor> combine_norms(at::TensorList norms, std::string_view axis);

}  // namespace tugline
