#pragma once

#include <future>
#include <vector>

#include "runtime/collective/communicator.h"
#include "runtime/ctr/dense_optimizer.h"
#include "runtime/rpc/post.h"

namespace tugline {

/// What becomes of one worker's dense gradients, in each dense mode. Its arguments must outlive it.
class DenseSync {
 public:
  DenseSync(const pb::DenseRequest::Open& setup, State& state, const DensePlace& place,
            Communicator& group, Post& post);

  void zero_gradients() { optimizer_.flat_gradients().zero_(); }
  /// All workers call it in every step, also one that has had no examples.
  void apply(uint64_t step, bool has_examples);
  /// Waits for the pushes that are under way.
  void settle();

 private:
  void step_together(bool has_examples);
  void sum_over_workers();
  void push();
  void average_weights();

  const pb::DenseRequest::Open& setup_;
  State& state_;
  Communicator& group_;
  Post& post_;
  DenseOptimizer optimizer_;
  /// By dense table.
  std::vector<std::future<Letter>> pushes_;
};

}  // namespace tugline
