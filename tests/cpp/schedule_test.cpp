// The graphs of the four schedules, and a user's edits to them.

#include "runtime/schedule/deadlock.h"
#include "runtime/schedule/graph_edits.h"
#include "runtime/schedule/pipeline_graph.h"
#include "runtime/schedule/simulation.h"
#include "tests/cpp/task_graphs.h"

namespace tugline {
namespace {

using testing::HasSubstr;

bool is_timed(const std::string& task) {
  return task.starts_with("forward") || task.starts_with("backward") || task.starts_with("weights");
}

struct Step {
  double seconds;
  /// By rank, its timed tasks in the order they fired, such as "F0 B0". A stage that is not the
  /// rank's first has small letters.
  std::vector<std::string> timelines;
};

/// A rank's forward pass, the gradient of its input and those of its weights each take one second.
Step step_with_equal_costs(const Layout& layout, int micro_batches) {
  const pb::TaskGraph graph =
      checked_graph(pipeline_graph(layout, micro_batches, {}), layout.ranks);
  const Topology topology(graph);
  const double share = static_cast<double>(layout.ranks) / layout.stages();
  std::vector<double> seconds(graph.tasks_size());
  std::vector<char> letters(graph.tasks_size());
  for (int stage = 0; stage < layout.stages(); ++stage) {
    auto add = [&](Phase phase, char letter) {
      const int task = topology.index_of(task_id(stage, phase));
      seconds[task] += share;
      letters[task] = stage < layout.ranks ? letter : static_cast<char>(std::tolower(letter));
    };
    add(Phase::kForward, 'F');
    add(Phase::kBackward, 'B');
    layout.deferring.contains(stage) ? add(Phase::kWeights, 'W') : add(Phase::kBackward, 'B');
  }
  std::vector<std::string> timelines(layout.ranks);
  const double end = Simulation(graph, seconds).run([&](const Simulation::Event& event) {
    if (seconds[event.task] == 0) return;
    std::string& text = timelines[graph.tasks(event.task).rank()];
    text += cat(text.empty() ? "" : " ", letters[event.task], event.firing.scope);
  });
  return {end, timelines};
}

TEST(Schedule, OneFOneBAlternatesAfterItsWarmUp) {
  EXPECT_THAT(step_with_equal_costs(Layout::of(pb::ONE_F_ONE_B, 3, 3), 4).timelines,
              testing::ElementsAre("F0 F1 F2 B0 F3 B1 B2 B3", "F0 F1 B0 F2 B1 F3 B2 B3",
                                   "F0 B0 F1 B1 F2 B2 F3 B3"));
}

TEST(Schedule, GpipeRunsAllForwardPassesFirst) {
  EXPECT_THAT(step_with_equal_costs(Layout::of(pb::GPIPE, 2, 2), 3).timelines,
              testing::Each("F0 F1 F2 B0 B1 B2"));
}

TEST(Schedule, ZeroBubbleLeavesWeightsForWhenNothingElseCanFire) {
  EXPECT_EQ(step_with_equal_costs(Layout::of(pb::ZERO_BUBBLE, 2, 2), 3).timelines[1],
            "F0 B0 F1 B1 W0 F2 B2 W1 W2");
}

TEST(Schedule, InterleavedTakesARoundThroughOneStageBeforeTheNext) {
  EXPECT_THAT(step_with_equal_costs(Layout::of(pb::INTERLEAVED, 2, 4), 4).timelines[0],
              testing::StartsWith("F0 F1 f0 f1 F2 "));
}

// The table of docs/schedules.md.
TEST(Schedule, WithEqualCostsTheBubbleIsThatOfThePaper) {
  constexpr double kF = 1;
  constexpr double kB = 1;
  constexpr double kW = 1;
  for (const int ranks : {4, 8, 64}) {
    for (const int micro_batches : {ranks, 2 * ranks, 4 * ranks}) {
      SCOPED_TRACE(cat(ranks, " ranks, ", micro_batches, " micro-batches"));
      auto bubble = [&](pb::Schedule schedule, int stages_each) {
        const Layout layout = Layout::of(schedule, ranks, stages_each * ranks);
        return step_with_equal_costs(layout, micro_batches).seconds -
               micro_batches * (kF + kB + kW);
      };
      EXPECT_EQ(bubble(pb::GPIPE, 1), (ranks - 1) * (kF + kB + kW));
      EXPECT_EQ(bubble(pb::ONE_F_ONE_B, 1), (ranks - 1) * (kF + kB + kW));
      EXPECT_EQ(bubble(pb::INTERLEAVED, 2), (ranks - 1) * (kF + kB + kW) / 2);
      EXPECT_EQ(bubble(pb::INTERLEAVED, 4), (ranks - 1) * (kF + kB + kW) / 4);
      EXPECT_EQ(bubble(pb::ZERO_BUBBLE, 1), (ranks - 1) * (kF + kB - kW));
    }
  }
}

Dependencies random_dependencies(int stages, std::mt19937_64& chance) {
  // Tensors may go from any pass to any later one, and state to any later stage.
  auto pass = [&](int index) {
    return index < stages ? task_id(index, Phase::kForward)
                          : task_id(2 * stages - 1 - index, Phase::kBackward);
  };
  Dependencies dependencies;
  for (int from = 0; from < 2 * stages; ++from) {
    for (int to = from + 1; to < 2 * stages; ++to) {
      if (chance() % 5 != 0) continue;
      dependencies.channels.emplace(pass(from), pass(to));
      if (to >= stages) continue;
      dependencies.channels.emplace(task_id(from, Phase::kPrepare), task_id(to, Phase::kPrepare));
    }
    if (from < stages && chance() % 6 == 0) dependencies.serial_stages.insert(from);
  }
  return dependencies;
}

TEST(Schedule, InAnyMessageOrderEachMicroBatchRunsOnceWithinItsWindowAndUpdatesComeLast) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(cat("seed ", seed));
    std::mt19937_64 chance(seed);
    const auto ranks = static_cast<int>(1 + chance() % 6);
    const auto micro_batches = static_cast<int>(1 + chance() % 10);
    const auto schedule = static_cast<pb::Schedule>(chance() % pb::AUTO);
    const int stages = schedule == pb::INTERLEAVED ? 2 * ranks : ranks;
    const Dependencies dependencies = random_dependencies(stages, chance);
    const Layout layout = Layout::of(schedule, ranks, stages);
    const ShuffledRun run(checked_graph(pipeline_graph(layout, micro_batches, dependencies), ranks),
                          seed);
    ASSERT_TRUE(run.drained());
    ASSERT_TRUE(run.every_sink_finished_once());

    std::map<std::string, int> fired;
    int updates = 0;
    for (const auto& [name, scope, ran_ops, condition] : run.fired) {
      if (name.starts_with("update")) ++updates;
      if (!is_timed(name)) continue;
      ASSERT_EQ(updates, 0);
      ASSERT_EQ(scope, fired[name]++);
      const int stage = std::stoi(name.substr(name.find('.') + 1));
      int window = stage < stages - ranks ? stages : stages - stage;
      if (schedule == pb::GPIPE) window = micro_batches;
      if (dependencies.serial_stages.contains(stage)) window = 1;
      const int begun = fired[cat("forward.", stage)];
      ASSERT_LE(begun - fired[cat("backward.", stage)], window);
      if (layout.deferring.contains(stage)) {
        ASSERT_LE(begun - fired[cat("weights.", stage)], stages + 1);
      }
    }
    EXPECT_EQ(updates, stages);
    EXPECT_THAT(fired, testing::Each(testing::Pair(testing::_, micro_batches)));
  }
}

GraphBuilder written_out() {
  return GraphBuilder(pipeline_graph(Layout::of(pb::ZERO_BUBBLE, 2, 2), 4, {}));
}

pb::TaskGraph with_edits(const GraphBuilder& edited, int micro_batches = 4,
                         const Dependencies& dependencies = {}) {
  const Layout layout = layout_of_edited(edited.graph, 2);
  const pb::TaskGraph generated = pipeline_graph(layout, micro_batches, dependencies);
  return checked_graph(apply_edits(generated, edited.graph, dependencies), 2);
}

TEST(GraphEdits, NoEditGivesTheSchedulesOwnGraph) {
  EXPECT_EQ(with_edits(written_out()).DebugString(),
            checked_graph(written_out().graph, 2).DebugString());
}

TEST(GraphEdits, BuffersPrioritiesAndNewTasksTakeEffectAlsoForAShortBatch) {
  GraphBuilder edited = written_out();
  edited.task("weights.1").set_priority(5);
  edited.chain({"forward.0", "watch"});
  edited.edge("forward.0", "backward.0", 1);
  for (const int micro_batches : {4, 3}) {
    GraphBuilder result(with_edits(edited, micro_batches));
    EXPECT_EQ(result.task("weights.1").priority(), 5);
    const ShuffledRun run(result.graph, 0);
    EXPECT_EQ(run.scopes_of("watch").size(), micro_batches);
    std::string order;
    for (const auto& each : run.fired) {
      if (each.name.ends_with("ward.0")) order += each.name[0];
    }
    EXPECT_EQ(order, std::string("fbfbfbfb").substr(0, size_t{2} * micro_batches));
  }
}

TEST(GraphEdits, WhatWouldChangeTheResultIsRefused) {
  using Mistake = void (*)(GraphBuilder&);
  const std::vector<std::pair<const char*, Mistake>> mistakes{
      {"no task runs 'forward.0'", [](GraphBuilder& b) { b.task("forward.0").clear_part(); }},
      {"no task runs 'update.1'", [](GraphBuilder& b) { b.task("update.1").clear_part(); }},
      {"two tasks run", [](GraphBuilder& b) { b.task("again").set_part("forward.1"); }},
      {"no part of this step", [](GraphBuilder& b) { b.task("x").set_part("backward.7"); }},
      {"must be on rank 1", [](GraphBuilder& b) { b.task("backward.1").set_rank(0); }},
      {"needs an edge from", [](GraphBuilder& b) { b.graph.mutable_edges()->RemoveLast(); }},
      {"micro_batches = 4", [](GraphBuilder& b) { b.task("prepare.0").set_run_per_steps(2); }},
      {"would stall", [](GraphBuilder& b) { b.edge("backward.0", "forward.1"); }}};
  for (const auto& [message, make] : mistakes) {
    GraphBuilder edited = written_out();
    make(edited);
    EXPECT_THAT(refusal_of([&] { with_edits(edited); }), HasSubstr(message));
  }
  EXPECT_THAT(refusal_of([] {
                with_edits(written_out(), 4, {{}, {0}});
              }),
              HasSubstr("the buffer from 'forward.0' to 'backward.0' must be 1"));
}

}  // namespace
}  // namespace tugline
