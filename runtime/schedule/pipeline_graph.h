#pragma once

#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "messages/pipeline.pb.h"
#include "messages/task.pb.h"

namespace tugline {

/// The tasks of each stage.
enum class Phase {
  /// Once a step: zeroes the gradients, and hands on weights that later stages also read.
  kPrepare,
  kForward,
  kBackward,
  /// The gradients of weights, where the layout takes them out of the backward pass.
  kWeights,
  /// Only of stage 0: turns the tokens of all finished micro-batches into one, which lets every
  /// stage update.
  kCommit,
  /// Once a step: hands the owner of a shared weight what this stage has summed of its gradient.
  kShare,
  /// With clipping, once a step: the norms of a stage's gradients, and on stage 0 their total.
  kMeasure,
  kClip,
  /// Once a step: runs the optimiser.
  kUpdate,
};

int64_t task_id(int stage, Phase phase);
/// Such as "forward.1".
std::string part_name(int stage, Phase phase);

/// Where a pipeline's stages are, and which tasks they have.
struct Layout {
  /// Stage s is on rank s mod `ranks`.
  static Layout of(pb::Schedule schedule, int ranks, int stages);

  int stages() const { return static_cast<int>(rank_of.size()); }

  pb::Schedule schedule = pb::ONE_F_ONE_B;
  int ranks = 0;
  /// By stage.
  std::vector<int> rank_of;
  /// The stages that have a task for the gradients of their weights.
  std::set<int> deferring;
  /// Each stage but the last may hold one more micro-batch, to have work while the first returns.
  bool runs_ahead = false;
  bool clips = false;
  bool recomputes = false;
};

/// What a step's programs need of its graph.
struct Dependencies {
  /// Pairs of tasks between which tensors cross.
  std::set<std::pair<int64_t, int64_t>> channels;
  /// Stages that may hold only one micro-batch at a time, to keep a buffer's reads and writes in
  /// the order of the plain loop.
  std::set<int> serial_stages;
  /// The stages that have a task to share their sums.
  std::set<int> sharing_stages = {};

  void merge(const Dependencies& other);
};

/// One training step. Micro-batch i has scope i, and what runs once a step has the minibatch scope.
/// The schedule is nothing but the credits and priorities here.
pb::TaskGraph pipeline_graph(const Layout& layout, int micro_batches,
                             const Dependencies& dependencies);

}  // namespace tugline
