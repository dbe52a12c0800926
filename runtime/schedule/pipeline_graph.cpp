#include "runtime/schedule/pipeline_graph.h"

#include <algorithm>
#include <array>

#include "runtime/base/text.h"
#include "runtime/schedule/topology.h"

namespace tugline {
namespace {

constexpr std::array kPhaseNames{"prepare", "forward", "backward", "weights", "commit",
                                 "share",   "measure", "clip",     "update"};
constexpr auto kPhases = static_cast<int64_t>(kPhaseNames.size());

void add_tasks(pb::TaskGraph& graph, const Layout& layout, const Dependencies& dependencies) {
  auto add = [&](int stage, Phase phase, int priority) -> pb::Task& {
    pb::Task& task = *graph.add_tasks();
    task.set_id(task_id(stage, phase));
    task.set_name(part_name(stage, phase));
    task.set_part(task.name());
    task.set_rank(layout.rank_of[stage]);
    task.set_priority(priority);
    task.set_in_minibatch_scope(phase == Phase::kPrepare || phase >= Phase::kCommit);
    // A rank takes a round of micro-batches through one of its stages before it turns to the next.
    const bool is_pass = phase == Phase::kForward || phase == Phase::kBackward;
    if (is_pass && layout.stages() > layout.ranks) task.set_group_size(layout.ranks);
    return task;
  };
  for (int stage = 0; stage < layout.stages(); ++stage) {
    pb::Task& prepare = add(stage, Phase::kPrepare, 0);
    prepare.set_type(pb::Task::AMPLIFIER);
    prepare.set_run_per_steps(graph.micro_steps());
    // Forward first keeps the later stages busy. Under 1F1B its credits are what make it yield.
    add(stage, Phase::kForward, 1);
  }
  for (int stage = layout.stages() - 1; stage >= 0; --stage) {
    add(stage, Phase::kBackward, 0).set_checks(true);
    if (layout.deferring.contains(stage)) add(stage, Phase::kWeights, -1).set_checks(true);
  }
  pb::Task& commit = add(0, Phase::kCommit, 0);
  commit.set_rank(0);
  commit.set_type(pb::Task::AMPLIFIER);
  commit.set_send_down_per_steps(graph.micro_steps());
  commit.set_commits(true);
  for (const int stage : dependencies.sharing_stages) add(stage, Phase::kShare, 0);
  if (layout.clips) {
    for (int stage = 0; stage < layout.stages(); ++stage) add(stage, Phase::kMeasure, 0);
    add(0, Phase::kClip, 0);
  }
  for (int stage = 0; stage < layout.stages(); ++stage) add(stage, Phase::kUpdate, 0);
}

/// How many micro-batches a stage may hold between their forward and backward passes.
int window(const Layout& layout, int stage, int micro_batches) {
  if (layout.schedule == pb::GPIPE) return micro_batches;
  const int stages_left = layout.stages() - stage;
  if (stages_left <= layout.ranks)
    return stages_left + (layout.runs_ahead && stages_left > 1 ? 1 : 0);
  // This is not its rank's last stage, so it works in whole rounds of micro-batches.
  return (stages_left + layout.ranks - 1) / layout.ranks * layout.ranks;
}

}  // namespace

int64_t task_id(int stage, Phase phase) { return stage * kPhases + static_cast<int64_t>(phase); }

int stage_of_task(int64_t task) { return static_cast<int>(task / kPhases); }

std::string part_name(int stage, Phase phase) {
  return cat(kPhaseNames.at(static_cast<size_t>(phase)), ".", stage);
}

Layout Layout::of(pb::Schedule schedule, int ranks, int stages) {
  Layout layout{schedule, ranks, {}, {}};
  for (int stage = 0; stage < stages; ++stage) {
    layout.rank_of.push_back(stage % ranks);
    // No stage waits for the backward pass of stage 0.
    if (schedule == pb::ZERO_BUBBLE && stage > 0) layout.deferring.insert(stage);
  }
  return layout;
}

void Dependencies::merge(const Dependencies& other) {
  channels.insert(other.channels.begin(), other.channels.end());
  serial_stages.insert(other.serial_stages.begin(), other.serial_stages.end());
  sharing_stages.insert(other.sharing_stages.begin(), other.sharing_stages.end());
}

pb::TaskGraph pipeline_graph(const Layout& layout, int micro_batches,
                             const Dependencies& dependencies) {
  pb::TaskGraph graph;
  graph.set_micro_steps(micro_batches);
  add_tasks(graph, layout, dependencies);

  std::set<std::pair<int64_t, int64_t>> edges = dependencies.channels;
  auto connect = [&](int from_stage, Phase from, int to_stage, Phase to) {
    edges.emplace(task_id(from_stage, from), task_id(to_stage, to));
  };
  connect(0, Phase::kBackward, 0, Phase::kCommit);
  for (const int stage : dependencies.sharing_stages) {
    connect(0, Phase::kCommit, stage, Phase::kShare);
    // A rank's run is over when its updates are.
    connect(stage, Phase::kShare, stage, Phase::kUpdate);
  }
  for (int stage = 0; stage < layout.stages(); ++stage) {
    connect(stage, Phase::kPrepare, stage, Phase::kForward);
    connect(stage, Phase::kForward, stage, Phase::kBackward);
    connect(0, layout.clips ? Phase::kClip : Phase::kCommit, stage, Phase::kUpdate);
    if (layout.clips) {
      connect(0, Phase::kCommit, stage, Phase::kMeasure);
      connect(stage, Phase::kMeasure, 0, Phase::kClip);
    }
    if (layout.deferring.contains(stage)) {
      connect(stage, Phase::kBackward, stage, Phase::kWeights);
      connect(stage, Phase::kWeights, 0, Phase::kCommit);
    }
    if (stage == 0) continue;
    connect(stage - 1, Phase::kForward, stage, Phase::kForward);
    connect(stage, Phase::kBackward, stage - 1, Phase::kBackward);
  }

  const int64_t commit = task_id(0, Phase::kCommit);
  auto credits = [&](int64_t source, int64_t target) {
    if (source >= task_id(stage_of_task(source), Phase::kCommit)) return 1;
    // These messages hold no memory, so they need no limit.
    if (target == commit || source == task_id(stage_of_task(source), Phase::kPrepare)) return -1;
    // No edge carries more than the earlier of its two stages holds.
    const int stage = std::min(stage_of_task(source), stage_of_task(target));
    // This is enough to defer all weight gradients until the pipeline has filled.
    if (target == task_id(stage, Phase::kWeights)) return stage + 1;
    return dependencies.serial_stages.contains(stage) ? 1 : window(layout, stage, micro_batches);
  };
  for (const auto& [source, target] : edges)
    add_edge(graph, source, target, credits(source, target));
  return graph;
}

}  // namespace tugline
