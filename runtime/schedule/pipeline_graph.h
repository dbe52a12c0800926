#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "messages/pipeline.pb.h"
#include "messages/task.pb.h"

namespace tugline {

/// The tasks of each stage.
enum class Phase {
  /// Once a step: zeroes the gradients, and sends the weights that later stages also read.
  kPrepare,
  kForward,
  kBackward,
  /// The gradients of weights, where the layout takes them out of the backward pass.
  kWeights,
  /// Only on stage 0: merges all micro-batches' messages into one, which lets every stage update.
  kCommit,
  /// Once a step: sends the owner of a shared weight the gradient that this stage has accumulated.
  kShare,
  /// With clipping, once a step: the norms of a stage's gradients, and on stage 0 their total.
  kMeasure,
  kClip,
  /// Once a step: runs the optimiser.
  kUpdate,
};

int64_t task_id(int stage, Phase phase);
int stage_of_task(int64_t task);
/// Returns a name such as "forward.1".
std::string part_name(int stage, Phase phase);

/// Where a pipeline's stages are, and which tasks they have.
struct Layout {
  /// Stage s is on rank s mod `ranks`.
  static Layout of(pb::Schedule schedule, int ranks, int stages);

  int stages() const { return static_cast<int>(rank_of.size()); }

  pb::Schedule schedule = pb::ONE_F_ONE_B;
  int ranks = 0;
  /// Indexed by stage.
  std::vector<int> rank_of;
  /// The stages that have a task for the gradients of their weights.
  std::set<int> deferring;
  /// Each stage but the last may hold one more micro-batch, to stay busy until a gradient returns.
  bool runs_ahead = false;
  bool clips = false;
  /// Every stage recomputes all that it can.
  bool recomputes = false;
  /// Otherwise these stages do, but only until they save no more bytes than this for a micro-batch.
  std::map<int, int64_t> saved_bytes_budget = {};
  /// As in `CutOptions`.
  double weight_of_state = 0;
  bool on_gpus = false;
};

/// What a step's programs require of its task graph.
struct Dependencies {
  /// Pairs of tasks between which tensors cross.
  std::set<std::pair<int64_t, int64_t>> channels;
  /// Stages that may hold only one micro-batch at a time, to keep a buffer's reads and writes in
  /// the order of the plain loop.
  std::set<int> serial_stages;
  /// The stages that have a `kShare` task.
  std::set<int> sharing_stages = {};

  void merge(const Dependencies& other);
};

/// Returns the graph of one training step. Micro-batch i has scope i, and tasks that run once a
/// step have the minibatch scope. The schedule is only the credits and priorities set here.
pb::TaskGraph pipeline_graph(const Layout& layout, int micro_batches,
                             const Dependencies& dependencies);

}  // namespace tugline
