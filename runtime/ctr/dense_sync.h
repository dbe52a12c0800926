#pragma once

#include <future>
#include <vector>

#include "runtime/collective/communicator.h"
#include "runtime/ctr/dense_optimizer.h"
#include "runtime/rpc/router.h"

namespace tugline {

/// Applies one worker's dense gradients, as the dense mode says. Its arguments must outlive it.
class DenseSync {
 public:
  DenseSync(const pb::OpenWorker& setup, State& state, const ExecutionTarget& target,
            Communicator& group, RpcRouter& rpc);

  void zero_gradients() { optimizer_.flat_gradients().zero_(); }
  /// All workers call it in every step, even one whose local batch is empty.
  void apply(uint64_t step, bool has_examples);
  /// Waits for the pushes in flight, and takes the parameters that they return.
  void flush();

 private:
  void all_reduce_and_step(bool has_examples);
  void sum_over_workers();
  void push();
  void average_weights();

  const pb::OpenWorker& setup_;
  State& state_;
  Communicator& group_;
  RpcRouter& rpc_;
  DenseOptimizer optimizer_;
  /// By dense shard.
  std::vector<ReplyFuture<pb::PushDenseGradients>> pushes_;
};

}  // namespace tugline
