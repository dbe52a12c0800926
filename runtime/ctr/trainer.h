#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>
#include <vector>

#include "messages/ctr.pb.h"
#include "runtime/ctr/pass_builder.h"
#include "runtime/ctr/scores.h"
#include "runtime/rpc/post.h"

namespace tugline {

/// The examples of one pass, in the order in which they ran.
struct PassResult {
  /// Of the whole run so far.
  Scores scores;
  uint64_t steps_done;
  std::vector<float> labels;
  std::vector<std::string> ids;
  /// One for each of the model's.
  std::vector<at::Tensor> outputs;
};

struct EpochPlan {
  /// With the seed, it picks the order and the negatives that are kept.
  uint64_t number = 0;
  /// The examples that are shuffled together. With 0 they keep their order.
  size_t shuffle_window = 0;
  /// A pass ends after each of these counts of the epoch's steps, which rise.
  std::vector<int64_t> stops = {};
};

/// How far an epoch had got at the end of some pass.
struct EpochPlace {
  int64_t steps = 0;
  /// What `Trainer::tally` gave then. At the start it is empty.
  std::vector<double> tally = {};
};

/// Leads the workers through passes, and builds each while they train on the one before.
/// Every call blocks. One thread uses it at a time.
class Trainer {
 public:
  using OnPass = std::function<void(PassResult)>;

  /// `check_interrupt` is called now and then during a wait, and throws to end it.
  Trainer(Post& post, const pb::TablePlace& table, const pb::TrainerOptions& options,
          const pb::DenseModel& model, std::function<void()> check_interrupt);

  void store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors);
  /// Copies. What was never set is undefined or empty.
  std::vector<at::Tensor> fetch(const std::vector<std::string>& names);

  /// Within an epoch the workers' buffers differ, and under K_STEP all of their state.
  void store_in_worker(int worker, const std::vector<std::string>& names,
                       const std::vector<at::Tensor>& tensors);
  std::vector<at::Tensor> fetch_from_worker(int worker, const std::vector<std::string>& names);

  /// One epoch, from `place` on. At its end all workers have the same dense weights and buffers.
  /// During `on_pass` the workers rest and all rows are in the table, so it may save them.
  Scores train(ExampleSource& source, const EpochPlan& plan, const OnPass& on_pass,
               const EpochPlace& place = {});
  Scores predict(ExampleSource& source, const OnPass& on_pass);

  /// The running metrics of the latest `train` or `predict`.
  std::vector<double> tally() const { return keeper_.tally(); }

  /// It seeds random ops.
  uint64_t steps_done = 0;

 private:
  using Answers = std::vector<std::future<Letter>>;

  ExampleStream::Options stream_options() const;
  Scores run(ExampleStream stream, bool trains, const OnPass& on_pass, const EpochPlace& place,
             std::span<const int64_t> stops);
  int64_t steps_in_a_pass(int64_t steps_before, uint64_t first_step, bool trains,
                          std::span<const int64_t> stops) const;
  void stage(Pass& pass);
  /// Counts its scores, and returns the model's outputs.
  std::vector<at::Tensor> run_pass(Pass& pass, bool trains);
  void count_scores(const Pass& pass, const at::Tensor& logits, const std::vector<Letter>& answers);
  void merge_dense();
  void store_in(const std::vector<pb::Addressee>& holders, const std::vector<std::string>& names,
                const std::vector<at::Tensor>& tensors);
  const pb::Addressee& holder_of(const std::string& name) const;
  std::vector<at::Tensor> fetch_from(const pb::Addressee& holder,
                                     const std::vector<std::string>& names);
  /// Waits for all, and throws the failure that is likeliest to be the cause of the others.
  /// A worker that fails before it has joined its group cannot stop the others' wait for it.
  std::vector<Letter> await(Answers answers, bool ends_at_a_failure = false) const;

  Post& post_;
  pb::DenseRequest::Open setup_;
  std::function<void()> check_interrupt_;
  std::vector<pb::Addressee> workers_;
  std::vector<std::string> parameters_;
  ScoreKeeper keeper_{1};
  /// If the workers are on GPUs.
  std::optional<GpuRoom> gpu_room_;
  uint64_t passes_staged_ = 0;
};

}  // namespace tugline
