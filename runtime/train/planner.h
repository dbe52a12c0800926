#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
#include "messages/pipeline.pb.h"
#include "runtime/collective/device_mesh.h"
#include "runtime/compiler/partition/training_stages.h"
#include "runtime/compiler/planner/fit_recomputation.h"
#include "runtime/ir/placement.h"
#include "runtime/rpc/rank_command.h"
#include "runtime/train/step_program.h"
#include "runtime/train/step_result.h"

namespace tugline {

/// One micro-batch: the next so many rows of a batch, and the program that was captured for them.
struct MicroBatch {
  int program;
  int64_t rows;
  size_t batch = 0;
};

/// The tensors of each batch. If several micro-batches share one, its tensors are split on dim 0,
/// but not scalars. A tensor on the meta device stands for one that the replica has loaded itself.
using Batches = std::vector<std::vector<at::Tensor>>;

/// Turns what a pipeline is asked to do into commands for its ranks. It remembers who owns which
/// state and what the ranks have installed, and sends nothing itself.
class Planner {
 public:
  explicit Planner(pb::PipelineOptions options);

  struct Planned {
    int id;
    /// The state that the program uses, and the part of it that a step changes.
    std::vector<std::string> state;
    std::vector<std::string> changing;
  };

  /// Optimises and partitions a captured program, and returns in `commands` the commands that
  /// install it. It gets a new id, unless it is given the one that it had before `lay_out`.
  Planned add_program(pb::Program program, RankCommands& commands, std::optional<int> id = {});
  RankCommands drop_program(int id);
  void set_optimizer(pb::Optimizer optimizer);
  uint64_t seed() const { return options_.seed(); }
  void set_seed(uint64_t seed) { options_.set_seed(seed); }
  /// Forgets all programs and owners, and plans under those options, but with the same seed.
  void lay_out(const pb::PipelineOptions& options);

  /// Returns commands that give each rank its part of those tensors. Optimiser state goes with its
  /// parameter. `shared` is as in `pb::StateNames`.
  RankCommands store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors,
                     bool shared = false);
  RankCommands load(const pb::Load& load) const;
  /// Says where to fetch that state. What all replicas hold alike comes from `replica`.
  std::vector<TiledState> tiles_of(const std::vector<std::string>& names, int replica = 0) const;
  std::vector<StatePart> parts_of(const std::string& name) const {
    return tiles_of({name})[0].parts;
  }

  /// Whether rank 0 holds all of that parameter or buffer.
  bool is_whole_on_rank_0(const std::string& name) const;

  /// Returns the commands that must precede such a step, or none if the last step was alike.
  RankCommands prepare_step(const std::vector<MicroBatch>& micro_batches);
  /// Call when those commands have failed.
  void forget_step() { prepared_ = {}; }
  /// What the step that was last prepared does with the gradients.
  std::shared_ptr<const StepRequirements> requirements() const { return requirements_; }

  /// Estimates the first replica's cost for a step of the latest training program. The step has
  /// `micro_batches`, or else as many as the options say.
  pb::CostEstimate estimate(std::optional<int> micro_batches = std::nullopt) const;

  /// For each replica, the indices of the micro-batches that it runs. The first has the most.
  using Shares = std::vector<std::vector<size_t>>;
  /// Returns the replicas that own the most on some rank, if that is more than the `first` does.
  std::set<int> fuller_replicas(const StepRequirements& requirements,
                                const pb::CostEstimate& first) const;
  Shares shares_of(const std::vector<MicroBatch>& micro_batches) const;
  /// Adds the command for all ranks of a replica. Those of its first stage get `feeds`.
  void address_replica(int replica, const pb::Command& command, const BundlePtr& feeds,
                       const BundlePtr& for_others, RankCommands& commands) const;

  /// `hyperparameters` has a tensor for each optimiser.
  RankCommands step(const std::vector<MicroBatch>& micro_batches, const Batches& batches,
                    at::TensorList hyperparameters, uint64_t steps_done) const;
  /// Combines the ranks' answers to those commands.
  StepResult result(const std::vector<MicroBatch>& micro_batches,
                    const std::vector<BundlePtr>& answers) const;

 private:
  /// What a program needs of a step, on the ranks that have one index on the tensor axis.
  struct Needs {
    StepRequirements requirements;
    ReplicaUses uses;
  };
  struct Installed {
    std::vector<Needs> needs;
    c10::ScalarType weight_dtype;
    std::vector<std::string> fetch_names;
    std::vector<int> fetch_ranks;
  };
  /// The programs of a step, and the number of micro-batches of its first replica.
  using StepShape = std::pair<std::set<int>, int>;

  RankCommands to_all() const;
  /// Returns the rank of a name's owner within a pipeline.
  int rank_of(const std::string& name) const;
  /// Has the ranks of one copy of the pipeline install their parts.
  void install(int id, const std::vector<pb::RankProgram>& parts, DeviceMesh::Coordinate copy,
               RankCommands& commands) const;
  int most_in_a_replica(size_t micro_batches) const;
  pb::Run run_of(const std::vector<MicroBatch>& micro_batches, const Shares& shares, int replica,
                 uint64_t steps_done) const;
  const DeviceMesh& mesh() const { return placement_.mesh(); }
  StepContext context() const { return {options_, optimizer_, owners_, *layout_, placement_}; }
  /// Hoists the casts of weights, and divides the stages' state among the replicas.
  ReplicaUses place_weights(TrainingStages& stages) const;
  /// Splits each tensor rank's program, with as little recomputation as fits the memory.
  std::vector<TrainingStages> split(const std::vector<pb::Program>& shards, Layout layout,
                                    bool counts);
  /// The same for the first program, which also chooses the layout, and may move the cuts to fit.
  std::vector<TrainingStages> split_first(const std::vector<pb::Program>& shards, bool counts);
  bool may_exceed_memory(const pb::Program& program) const;
  CompiledMemory memory_of(TrainingStages stages) const;
  /// `micro_batches` counts those of one replica.
  pb::CostEstimate estimate(const TrainingStages& stages, const ReplicaUses& uses,
                            int micro_batches) const;
  pb::TaskGraph graph_for(int micro_batches, const Dependencies& dependencies) const;

  pb::PipelineOptions options_;
  pb::Optimizer optimizer_;
  /// The first program decides the layout.
  std::optional<Layout> layout_;
  Owners owners_;
  StatePlacement placement_;
  /// The first tensor rank's.
  TrainingStages latest_;
  ReplicaUses latest_uses_;
  std::map<int, Installed> programs_;
  int last_id_ = 0;
  StepShape prepared_;
  std::shared_ptr<const StepRequirements> requirements_;
};

}  // namespace tugline
