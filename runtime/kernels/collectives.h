#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "messages/cluster.pb.h"
#include "runtime/collective/communicator.h"

/// The ops by which the ranks that share a stage combine their shares.
namespace tugline {

/// While it lives, this thread's collective ops use `group`, which may be null if there are none.
class ThreadsGroup {
 public:
  explicit ThreadsGroup(Communicator* group);
  ThreadsGroup(const ThreadsGroup&) = delete;
  ThreadsGroup& operator=(const ThreadsGroup&) = delete;
  ~ThreadsGroup();

  /// The collectives that have begun, and that have ended.
  int64_t begun = 0;
  int64_t ended = 0;
  /// Set if one has failed because a rank is lost. What the op throws no longer says which.
  std::optional<pb::Failure> loss;
  Communicator* const group;
};

/// The sum of the ranks' tensors, with this one's strides if it is dense.
at::Tensor all_reduce(const at::Tensor& share);

/// The ranks' tensors joined on `dim`, in which they have `sizes`.
at::Tensor all_gather(const at::Tensor& share, int64_t dim, c10::IntArrayRef sizes);

}  // namespace tugline
