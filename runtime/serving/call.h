#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "messages/serving.pb.h"
#include "runtime/tensor/bundle.h"

namespace tugline {

/// One trip through all stages: a forward pass, a prefill or a decode step.
struct Iteration {
  pb::BatchHeader header;
  std::vector<at::Tensor> tensors = {};
};

/// A call's results so far.
struct Answer {
  std::vector<int64_t> tokens;
  /// They carry metadata, and may lie in another rank's memory: copy what you keep.
  BundlePtr outputs;
  std::optional<pb::Failure> failure;
  bool is_done = false;
};

/// One call of a served model: it says what to compute next, and makes its answer from the results.
class Call {
 public:
  Call() = default;
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  /// Returns none once the stages hold nothing of it. `answer.is_done` may be set before that.
  virtual std::optional<Iteration> next_iteration() = 0;
  virtual void take(std::vector<at::Tensor> results) = 0;

  Answer answer;
};

/// Both throw CONFIG errors, and `model` must outlive them. Ops may change `inputs`.
std::unique_ptr<Call> make_run(const pb::ExportedModel& model, const TensorBundle& inputs);
std::unique_ptr<Call> make_sequence(const pb::ExportedModel& model, pb::Generation generation);

}  // namespace tugline
