#pragma once

#include <vector>

#include "messages/task.pb.h"
#include "runtime/collective/communicator.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// Some of a rank's gradients or buffers, and the collectives that make them equal on all replicas.
class Bucket {
 public:
  /// The bucket points into `state`, which must outlive it.
  Bucket(const pb::Bucket& plan, const pb::RankProgram& program, State& state);

  const std::vector<at::Tensor*>& tensors() const { return tensors_; }
  /// On a GPU, a dense sum is the only kind of bucket that needs no host synchronisation.
  bool is_a_dense_sum() const { return kind_ == pb::Bucket::SUM; }
  bool holds_gradients() const { return first_.kind() == pb::Variable::GRADIENT; }

  /// `staging` is scratch memory that is reused between calls. Returns the bytes reduced.
  int64_t reduce(Communicator& group, at::Tensor& staging) const;
  /// Makes the same calls on dummy data, so that a failed rank does not block its replicas.
  void reduce_dummy_data(Communicator& group) const;

 private:
  int64_t sum(Communicator& group, at::Tensor& staging) const;
  int64_t sum_rows(Communicator& group, at::Tensor& gradient) const;

  pb::Bucket::Kind kind_;
  pb::Variable first_;
  c10::ScalarType dtype_;
  int64_t elements_ = 0;
  std::vector<at::Tensor*> tensors_;
};

}  // namespace tugline
