#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "messages/batch.pb.h"
#include "messages/export.pb.h"
#include "runtime/tensor/bundle.h"

namespace tugline {

/// A call's results so far.
struct Answer {
  std::vector<int64_t> tokens;
  std::vector<pb::TokenLogprobs> logprobs;
  int64_t cached_tokens = 0;
  /// They carry metadata, and may lie in another rank's memory: copy what you keep.
  BundlePtr outputs;
  std::optional<pb::Failure> failure;
  bool is_done = false;

  void fail(const pb::Failure& cause) {
    if (!std::exchange(is_done, true)) failure = cause;
  }
};

/// What a call needs computed next: a whole forward pass, or the rest of `tokens` by a decoder.
struct NextStep {
  /// The index of the program among a plan's parts.
  int part = 0;
  const pb::Decoder* decoder = nullptr;
  std::span<const int64_t> tokens = {};
  int64_t prompt_length = 0;
  /// A forward pass counts as so many tokens.
  int64_t rows = 0;
};

/// One call of a served model: it says what to compute next, and makes its answer from the results.
class Call {
 public:
  Call() = default;
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  /// It holds until `take`.
  virtual NextStep step() const = 0;
  /// Says in `member` whether to sample after its `past` and `count`, and returns its feeds, unless
  /// the decoder is paged. With `may_repeat`, the step may be described again after a failure.
  virtual std::vector<at::Tensor> describe(pb::BatchMember& member, bool may_repeat) = 0;
  /// Takes a sampled token, or else the results of a forward pass.
  virtual void take(const pb::BatchMember& member, std::vector<at::Tensor> results) = 0;

  Answer answer;
  /// It may make a kernel fail, and so shares neither a batch nor a prefix.
  bool runs_alone = false;
};

/// The most tokens that a sequence of the model may have, or 0.
int64_t max_length_of(const pb::ExportedModel& model);

/// Both throw CONFIG errors, and `model` must outlive them. Ops may change `inputs`. The cache has
/// room for a sequence of `cache_tokens`, or with 0 for any.
std::unique_ptr<Call> make_run(const pb::ExportedModel& model, const TensorBundle& inputs,
                               int64_t cache_tokens);
std::unique_ptr<Call> make_sequence(const pb::ExportedModel& model, pb::Generation generation,
                                    const TensorBundle& inputs, int64_t cache_tokens);

}  // namespace tugline
