#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "actors/api/serving_rank.h"

namespace tugline {

struct DistModelTensor {
  std::string name;
  at::Tensor data;
  /// The offsets of its sequences along dimension 0, coarsest level first.
  std::vector<std::vector<int64_t>> lod = {};
};

using TimeLimit = std::optional<std::chrono::duration<double>>;

/// A request in flight. Destroying it cancels the request.
class PendingCall {
 public:
  PendingCall(std::shared_ptr<RequestQueue> queue, const pb::ServingRequest& request,
              BundlePtr inputs, TimeLimit limit, std::function<void()> check_interrupt);

  /// Waits for a slot in the queue.
  void await_acceptance();
  /// Waits for the outputs of a forward pass.
  BundlePtr await_outputs();
  /// Returns none at the sequence's end, or once it is cancelled. One thread calls it at a time.
  std::optional<int64_t> next_token();
  /// Those of the token that `next_token` has last returned, if the generation asked for them.
  const std::optional<pb::TokenLogprobs>& logprobs() const { return last_logprobs_; }
  /// How many of the prompt's tokens came from the prefix cache. It is known with the first token.
  int64_t cached_tokens() const { return cached_tokens_; }
  /// From any thread.
  void cancel();

 private:
  /// Throws the call's failure, or TIMEOUT. Either ends the call.
  void wait_until(const std::function<bool()>& holds);

  std::shared_ptr<RequestQueue> queue_;
  std::mutex mutex_;
  std::unique_ptr<RequestHandle> handle_;
  std::atomic<bool> is_cancelled_ = false;
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
  TimeLimit limit_;
  std::function<void()> check_interrupt_;
  bool is_accepted_ = false;
  std::deque<int64_t> tokens_;
  std::deque<pb::TokenLogprobs> logprobs_;
  std::optional<pb::TokenLogprobs> last_logprobs_;
  std::atomic<int64_t> cached_tokens_ = 0;
  BundlePtr outputs_;
};

/// Serves a model that is split across ranks. Any number of threads may call it at once.
///
/// A call throws CONFIG for inputs that do not fit, OP if a kernel fails, and TIMEOUT; other calls
/// go on. NODE means that a rank is lost, and then all calls throw it.
class DistModel {
 public:
  explicit DistModel(DistModelConfig config) : config_(std::move(config)) {}
  DistModel(const DistModel&) = delete;
  DistModel& operator=(const DistModel&) = delete;
  ~DistModel();

  /// Returns when all ranks have their weights.
  void init();
  std::vector<pb::Join> nodes() const { return rank()->nodes(); }

  /// Returns the outputs, in memory of their own. It copies the inputs, and never changes them.
  std::vector<DistModelTensor> run(const std::vector<DistModelTensor>& inputs,
                                   TimeLimit limit = {});
  /// Returns once the sequence has a slot in the queue. The limit covers the whole generation.
  /// `inputs` are for the encoder, or else the model's inputs besides the tokens.
  std::unique_ptr<PendingCall> generate(const pb::Generation& generation, TimeLimit limit = {},
                                        const std::vector<DistModelTensor>& inputs = {});

  /// Only rank 0 has these two.
  pb::ServingStats stats() const { return rank()->queue()->stats(); }
  std::vector<int64_t> end_tokens() const { return rank()->queue()->end_tokens(); }

  /// Runs in flight get their answers, and all other calls fail.
  void close();

 private:
  std::shared_ptr<ServingRank> rank() const;
  std::unique_ptr<PendingCall> begin(pb::ServingRequest request, BundlePtr inputs, TimeLimit limit);

  DistModelConfig config_;
  /// Held by `init` and `close`.
  std::mutex lifecycle_mutex_;
  mutable std::mutex mutex_;
  std::shared_ptr<ServingRank> rank_;
  bool is_closed_ = false;
  std::atomic<uint64_t> calls_ = 0;
  OwningProcess home_;
};

}  // namespace tugline
