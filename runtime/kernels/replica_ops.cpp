#include "runtime/kernels/replica_ops.h"

#include <ATen/ops/stack.h>

#include "runtime/base/error.h"
#include "runtime/collective/bucket_queue.h"
#include "runtime/kernels/collectives.h"

namespace tugline {
namespace {

thread_local BucketQueue* current_queue = nullptr;

BucketQueue& replica_queue() {
  TUGLINE_CHECK(current_queue != nullptr, "a collective has no replicas");
  return *current_queue;
}

}  // namespace

ReplicaScope::ReplicaScope(BucketQueue* queue) { current_queue = queue; }
ReplicaScope::~ReplicaScope() { current_queue = nullptr; }

void reduce_scatter(const at::Tensor& /*sum*/, const at::Tensor& gradient, std::string_view name) {
  replica_queue().reduce_scatter(name, gradient);
}

void gather_weight(const at::Tensor& whole, const at::Tensor& /*shard*/, std::string_view name) {
  const at::Tensor gathered = replica_queue().gather(name);
  if (whole.sizes() != gathered.sizes() || whole.strides() != gathered.strides() ||
      whole.dtype() != gathered.dtype()) {
    return whole.set_data(gathered);
  }
  whole.storage().set_data_ptr_noswap(gathered.storage().set_data_ptr({nullptr, whole.device()}));
  whole.storage().set_nbytes(gathered.nbytes());
}

void release_weight(const at::Tensor& whole) {
  whole.storage().set_data_ptr_noswap({nullptr, whole.device()});
  whole.storage().set_nbytes(0);
}

std::vector<at::Tensor> combine_norms(at::TensorList norms, std::string_view axis) {
  at::Tensor squares = at::stack(norms).to(at::kDouble).square();
  if (axis == kReplicaAxis) {
    replica_queue().all_reduce(squares);
  } else {
    squares = all_reduce(squares);
  }
  // One cast serves all norms, if they have the same dtype.
  const at::Tensor roots = squares.sqrt();
  std::vector<at::Tensor> combined = roots.to(norms[0].scalar_type()).unbind();
  for (size_t i = 1; i < norms.size(); ++i) {
    if (norms[i].dtype() != norms[0].dtype())
      combined[i] = roots[static_cast<int64_t>(i)].to(norms[i].scalar_type());
  }
  return combined;
}

}  // namespace tugline
