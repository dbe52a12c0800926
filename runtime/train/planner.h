#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
#include "messages/pipeline.pb.h"
#include "runtime/compiler/partition/placement.h"
#include "runtime/rpc/rank_command.h"
#include "runtime/train/step_result.h"

namespace tugline {

/// One micro-batch: the next so many rows of a batch, and the program that was captured for them.
struct MicroBatch {
  int program;
  int64_t rows;
  size_t batch = 0;
};

/// The tensors of each. If several pieces share one, those that have dimensions are cut on dim 0.
using Batches = std::vector<std::vector<at::Tensor>>;

/// Turns what a pipeline is asked to do into commands for its ranks. It remembers who owns which
/// state and what the ranks have installed, and sends nothing itself.
class Planner {
 public:
  explicit Planner(pb::PipelineOptions options);

  struct Planned {
    int id;
    /// The state that it uses, and the part of that which steps change.
    std::vector<std::string> state;
    std::vector<std::string> changing;
  };

  /// Rewrites, cuts and places a captured program, and adds the commands that install it.
  Planned add_program(pb::Program program, RankCommands& commands);
  RankCommands drop_program(int id);
  void set_optimizer(pb::Optimizer optimizer);
  uint64_t seed() const { return options_.seed(); }
  void set_seed(uint64_t seed) { options_.set_seed(seed); }
  /// Forgets all programs and owners, and plans for a single rank from now on.
  void use_one_rank();

  /// Orders to the owners of `names`. Each replica has one. Optimiser state goes with its
  /// parameter. `shared` is as in `pb::StateNames`.
  RankCommands store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors,
                     bool shared = false) const;
  RankCommands load(const pb::Load& load) const;
  /// All replicas hold the same.
  RankCommands fetch(const std::vector<std::string>& names, int replica) const;

  /// Of the first replica.
  int rank_of(const std::string& name) const;

  /// The commands that must precede a step of these pieces; none if the last step was like it.
  RankCommands prepare_step(const std::vector<MicroBatch>& pieces);
  /// Call when those commands have failed.
  void forget_step() { prepared_ = {}; }

  /// What the cost model expects of a step in which every piece has the latest program that
  /// trains.
  /// It has `pieces` of them, or else as many as the options say. It shows the first replica.
  pb::CostEstimate forecast(std::optional<int> pieces = std::nullopt) const;

  RankCommands step(const std::vector<MicroBatch>& pieces, const Batches& batches,
                    const at::Tensor& hyperparameters, uint64_t steps_done) const;
  /// From the ranks' answers to those commands.
  StepResult result(const std::vector<MicroBatch>& pieces,
                    const std::vector<BundlePtr>& answers) const;

 private:
  struct Installed {
    StepNeeds needs;
    c10::ScalarType weight_dtype;
    std::vector<std::string> fetch_names;
    std::vector<int> fetch_ranks;
  };
  /// The programs of a step and the most pieces that a replica has.
  using StepShape = std::pair<std::set<int>, size_t>;

  RankCommands to_all() const;
  /// The first replica's commands, for the others too, less those that say nothing.
  RankCommands in_all_replicas(RankCommands commands) const;
  void install(int id, std::vector<pb::RankProgram> parts, RankCommands& commands) const;
  size_t most_pieces(size_t pieces) const;
  pb::Run run_of(const std::vector<MicroBatch>& pieces, int replica, uint64_t steps_done) const;
  /// The rank of each piece's replica that is numbered 0 within it.
  std::vector<int> first_ranks(size_t pieces) const;
  pb::TaskGraph graph_for(int micro_batches, const Dependencies& dependencies) const;

  pb::PipelineOptions options_;
  pb::Optimizer optimizer_;
  /// The first program decides it.
  std::optional<Layout> layout_;
  Owners owners_;
  Placement latest_;
  std::map<int, Installed> programs_;
  int last_id_ = 0;
  StepShape prepared_;
};

}  // namespace tugline
