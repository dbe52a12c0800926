#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "messages/ctr.pb.h"
#include "runtime/ctr/pass_builder.h"
#include "runtime/ctr/scores.h"
#include "runtime/rpc/router.h"

namespace tugline {

/// The examples of one pass, in the order in which they ran.
struct PassResult {
  /// The scores of the whole run so far.
  Scores scores;
  uint64_t steps_done;
  std::vector<float> labels;
  std::vector<std::string> ids;
  /// One tensor for each of the model's outputs.
  std::vector<at::Tensor> outputs;
};

struct EpochPlan {
  /// With the seed, it picks the order and the negatives that are kept.
  uint64_t number = 0;
  /// The examples that are shuffled together. With 0 they keep their order.
  size_t shuffle_window = 0;
  /// A pass ends after each of these step counts within the epoch, which increase.
  std::vector<int64_t> stops = {};
};

/// How far an epoch had got at the end of some pass.
struct EpochProgress {
  int64_t steps = 0;
  /// What `Trainer::score_counters` returned then. At the start it is empty.
  std::vector<double> score_counters = {};
};

/// Drives the workers through passes, and builds the next pass while they train on the current one.
/// Every call blocks. One thread uses it at a time.
class Trainer {
 public:
  using OnPass = std::function<void(PassResult)>;

  /// `check_interrupt` is called now and then during a wait, and throws to end it.
  Trainer(RpcRouter& rpc, const pb::TableSpec& table, const pb::TrainerOptions& options,
          const pb::DenseModel& model, std::function<void()> check_interrupt);

  void store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors);
  /// Returns copies. What was never set is undefined or empty.
  std::vector<at::Tensor> fetch(const std::vector<std::string>& names);

  /// Within an epoch the workers' buffers differ, and under K_STEP all of their state.
  void store_in_worker(int worker, const std::vector<std::string>& names,
                       const std::vector<at::Tensor>& tensors);
  std::vector<at::Tensor> fetch_from_worker(int worker, const std::vector<std::string>& names);

  /// One epoch, from `progress` on. At its end all workers have the same dense weights and buffers.
  /// During `on_pass` the workers are idle and all rows are in the table, so it may save them.
  Scores train(ExampleSource& source, const EpochPlan& plan, const OnPass& on_pass,
               const EpochProgress& progress = {});
  Scores predict(ExampleSource& source, const OnPass& on_pass);

  /// The running metrics of the latest `train` or `predict`.
  std::vector<double> score_counters() const { return scores_.counters(); }

  /// It seeds random ops.
  uint64_t steps_done = 0;

 private:
  using PassReplies = std::vector<Reply<pb::PassOutputs>>;

  ExampleStream::Options stream_options() const;
  Scores run(ExampleStream stream, bool trains, const OnPass& on_pass,
             const EpochProgress& progress, std::span<const int64_t> stops);
  int64_t steps_in_a_pass(int64_t steps_before, uint64_t first_step, bool trains,
                          std::span<const int64_t> stops) const;
  void prefetch(Pass& pass);
  /// Adds the pass's scores, and returns the model's outputs.
  std::vector<at::Tensor> run_pass(Pass& pass, bool trains);
  void count_scores(const Pass& pass, const at::Tensor& logits, const PassReplies& replies);
  void merge_dense();
  void store_in(const std::vector<pb::ActorAddress>& owners, const std::vector<std::string>& names,
                const std::vector<at::Tensor>& tensors);
  const pb::ActorAddress& owner_of(const std::string& name) const;
  std::vector<at::Tensor> fetch_from(const pb::ActorAddress& owner,
                                     const std::vector<std::string>& names);
  /// Waits for all replies, and throws the failure that is likeliest to have caused the others.
  /// `fails_fast` is for workers that have no group yet, and so cannot interrupt each other.
  template <class Result>
  std::vector<Result> await(std::vector<std::future<Result>> pending,
                            bool fails_fast = false) const;

  RpcRouter& rpc_;
  pb::OpenWorker setup_;
  std::function<void()> check_interrupt_;
  std::vector<pb::ActorAddress> workers_;
  std::vector<std::string> parameters_;
  ScoreAccumulator scores_{1};
  /// These two are empty unless the workers are on GPUs.
  std::vector<pb::GpuInfo> gpus_;
  std::optional<GpuBudget> gpu_budget_;
  uint64_t passes_prefetched_ = 0;
};

}  // namespace tugline
