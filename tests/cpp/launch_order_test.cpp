// Fixed orders of transfers, run over a transport that matches and blocks as NCCL does.

#include "runtime/schedule/launch_order.h"

#include "runtime/schedule/deadlock.h"
#include "runtime/schedule/pipeline_graph.h"
#include "runtime/schedule/replica_graph.h"
#include "tests/cpp/task_graphs.h"

namespace tugline {
namespace {

using LaunchOrders = std::vector<std::vector<Launch>>;

struct DeviceStep {
  pb::TaskGraph graph;
  std::set<std::pair<int64_t, int64_t>> channels;
  std::vector<double> seconds;
  DeviceMesh mesh;

  LaunchOrders orders() const { return launch_order(graph, channels, seconds); }
};

/// With `chance`, there are also skips, shared weights, clipping and uneven costs.
DeviceStep device_step(pb::Schedule schedule, int ranks, int stages, int micro_batches,
                       int replicas = 1, std::mt19937* chance = nullptr) {
  auto happens = [&](unsigned one_in) { return chance != nullptr && (*chance)() % one_in == 0; };
  Layout layout = Layout::of(schedule, ranks, stages);
  layout.clips = happens(2);
  Dependencies needs;
  auto cross = [&](int from_stage, Phase from, int to_stage, Phase to) {
    needs.channels.emplace(task_id(from_stage, from), task_id(to_stage, to));
  };
  for (int late = 1; late < stages; ++late) {
    for (int early = 0; early < late; ++early) {
      const bool shares_a_weight = happens(6);
      if (shares_a_weight) cross(early, Phase::kPrepare, late, Phase::kPrepare);
      if (early == late - 1 || happens(4)) cross(early, Phase::kForward, late, Phase::kForward);
      if (early == late - 1 || shares_a_weight || happens(4))
        cross(late, Phase::kBackward, early, Phase::kBackward);
    }
    if (!layout.clips) continue;
    cross(late, Phase::kMeasure, 0, Phase::kClip);
    cross(0, Phase::kClip, late, Phase::kUpdate);
  }
  pb::TaskGraph graph = pipeline_graph(layout, micro_batches, needs);
  const DeviceMesh mesh{.replicas = replicas, .stages = ranks};
  if (replicas > 1) graph = replica_graph(graph, mesh);
  DeviceStep step{checked_graph(graph, ranks * replicas), {}, {}, mesh};
  for (int replica = 0; replica < replicas; ++replica) {
    for (const auto& [from, to] : needs.channels)
      step.channels.emplace(task_in_copy(from, mesh, {replica}), task_in_copy(to, mesh, {replica}));
  }
  std::map<std::string, double> by_part;
  for (const pb::Task& task : step.graph.tasks()) {
    const double drawn = chance != nullptr ? static_cast<double>((*chance)() % 5) : 1;
    const bool is_free = replicas > 1 && task.in_minibatch_scope();
    step.seconds.push_back(is_free ? 0 : by_part.try_emplace(task.part(), drawn).first->second);
  }
  return step;
}

/// The real firing rules, with launches in streams. Only the head of a stream can run. A send ends
/// only together with a receive at the head of the peer's stream, whichever message that was meant
/// for, and a firing only together with those of all replicas. Nothing is buffered. No move
/// keeps another from being made, so one run speaks for all timings.
class BlockingRun {
 public:
  enum class Streams { kOneForARank, kOneForEachCommunicator };
  enum class CommandResult { kFinished, kStalled, kMixedUp };

  static CommandResult of(const DeviceStep& step, const LaunchOrders& orders, Streams streams) {
    return BlockingRun(step, orders, streams).run();
  }

 private:
  using Kind = Launch::Kind;
  static constexpr int kCompute = -1;

  BlockingRun(const DeviceStep& step, const LaunchOrders& orders, Streams streams)
      : step_(step), ranks_(static_cast<int>(orders.size())), kind_of_streams_(streams) {
    for (int rank = 0; rank < ranks_; ++rank) {
      for (const Launch& launch : orders[rank]) stream(rank, launch.peer).push_back(launch);
    }
    for (const pb::Task& task : step.graph.tasks()) {
      tasks_[task.id()] = &task;
      rules_[task.id()] = FiringRule::make(task, step.graph);
    }
    deliver(kSourceId, {kSourceId, pb::START, 0});
  }

  std::deque<Launch>& stream(int rank, int peer) {
    return streams_[{rank, kind_of_streams_ == Streams::kOneForARank ? kCompute : peer}];
  }

  CommandResult run() {
    for (bool has_moved = true; has_moved && !is_mixed_up_;) {
      has_moved = false;
      for (auto& [key, launches] : streams_) {
        while (!launches.empty() && advance(key.first, launches)) has_moved = true;
      }
    }
    if (is_mixed_up_) return CommandResult::kMixedUp;
    auto is_empty = [](const auto& entry) { return entry.second.empty(); };
    auto is_settled = [](const auto& entry) { return entry.second->is_settled(); };
    const bool is_over = std::ranges::all_of(streams_, is_empty) &&
                         std::ranges::all_of(unsent_, is_empty) &&
                         std::ranges::all_of(rules_, is_settled);
    return is_over ? CommandResult::kFinished : CommandResult::kStalled;
  }

  bool advance(int rank, std::deque<Launch>& launches) {
    const Launch head = launches.front();
    const std::string& name = tasks_.at(head.task)->name();
    const bool is_in_a_tree = name.starts_with("agree") || name.starts_with("commit");
    if (head.kind == Kind::kFire && head.runs_ops && !is_in_a_tree)
      return fire_in_all_replicas(rank, head);
    if (head.kind == Kind::kReceive) return false;
    if (!(head.kind == Kind::kFire ? fire(rank, head) : transfer(rank, head))) return false;
    launches.pop_front();
    return true;
  }

  bool fire(int rank, const Launch& launch) {
    FiringRule& rule = *rules_.at(launch.task);
    if (!rule.ready()) return false;
    is_mixed_up_ |= rule.ready()->scope != launch.scope || tasks_.at(launch.task)->rank() != rank;
    Effects effects;
    rule.fired(false, effects);
    for (const TaskSignal& sent : effects.signals) {
      const std::pair edge(launch.task, sent.target);
      if (sent.is_data() && step_.channels.contains(edge) &&
          tasks_.at(sent.target)->rank() != rank) {
        unsent_[edge].push_back(sent);
      } else {
        deliver(launch.task, sent);
      }
    }
    return true;
  }

  bool transfer(int rank, const Launch& send) {
    std::deque<TaskSignal>& messages = unsent_[{send.task, send.target}];
    std::deque<Launch>& peers = stream(send.peer, rank);
    if (messages.empty() || peers.empty()) return false;
    const Launch receive = peers.front();
    if (receive.kind != Kind::kReceive || receive.peer != rank) return false;
    is_mixed_up_ |= receive.task != send.task || receive.target != send.target ||
                    receive.scope != messages.front().scope ||
                    tasks_.at(send.target)->rank() != send.peer;
    deliver(send.task, messages.front());
    messages.pop_front();
    peers.pop_front();
    return true;
  }

  /// A firing with ops is a collective, which needs the same firing in every replica.
  bool fire_in_all_replicas(int rank, const Launch& launch) {
    const std::vector<int> group = step_.mesh.group(rank, DeviceMesh::Axis::kReplica);
    const int64_t offset = task_in_copy(0, step_.mesh, step_.mesh.coordinate(rank));
    for (const int other : group) {
      const std::deque<Launch>& launches = stream(other, kCompute);
      const int64_t task =
          task_in_copy(launch.task - offset, step_.mesh, step_.mesh.coordinate(other));
      if (launches.empty() || launches[0].kind != Kind::kFire || launches[0].task != task ||
          !rules_.at(task)->ready()) {
        return false;
      }
    }
    for (const int other : group) {
      fire(other, stream(other, kCompute).front());
      stream(other, kCompute).pop_front();
    }
    return true;
  }

  void deliver(int64_t sender, const TaskSignal& sent) {
    Effects effects;
    rules_.at(sent.target)->on(sender, sent.signal, sent.scope, effects);
    for (const TaskSignal& next : effects.signals) deliver(sent.target, next);
  }

  const DeviceStep& step_;
  int ranks_;
  Streams kind_of_streams_;
  std::map<int64_t, const pb::Task*> tasks_;
  std::map<int64_t, std::unique_ptr<FiringRule>> rules_;
  std::map<std::pair<int, int>, std::deque<Launch>> streams_;
  std::map<std::pair<int64_t, int64_t>, std::deque<TaskSignal>> unsent_;
  bool is_mixed_up_ = false;
};

void expect_command_result(const DeviceStep& step, const LaunchOrders& orders,
                           BlockingRun::CommandResult command_result) {
  using enum BlockingRun::Streams;
  EXPECT_EQ(BlockingRun::of(step, orders, kOneForARank), command_result);
  EXPECT_EQ(BlockingRun::of(step, orders, kOneForEachCommunicator), command_result);
}

/// Each task receives its inputs, runs, and sends its outputs.
LaunchOrders receiving_on_demand(const LaunchOrders& orders) {
  LaunchOrders naive(orders.size());
  for (size_t rank = 0; rank < orders.size(); ++rank) {
    for (const Launch& launch : orders[rank]) {
      if (launch.kind == Launch::Kind::kReceive) continue;
      for (const Launch& input : orders[rank]) {
        if (launch.kind == Launch::Kind::kFire && input.kind == Launch::Kind::kReceive &&
            input.target == launch.task && input.scope == launch.scope)
          naive[rank].push_back(input);
      }
      naive[rank].push_back(launch);
    }
  }
  return naive;
}

TEST(LaunchOrder, NoScheduleStallsOrMixesUpItsTensors) {
  std::mt19937 chance(1);
  for (const auto schedule : {pb::ONE_F_ONE_B, pb::GPIPE, pb::INTERLEAVED, pb::ZERO_BUBBLE}) {
    for (int stages = 2; stages <= 8; ++stages) {
      for (int ranks = schedule == pb::INTERLEAVED ? 2 : stages; ranks <= stages; ++ranks) {
        for (const int micro_batches : {1, stages - 1, stages, 2 * stages + 1}) {
          for (int trial = 0; trial < 9; ++trial) {
            const int replicas = 1 + trial % 3;
            SCOPED_TRACE(cat(pb::Schedule_Name(schedule), ", ", stages, " stages on ", ranks,
                             " ranks, ", micro_batches, " micro-batches, trial ", trial));
            const DeviceStep step = device_step(schedule, ranks, stages, micro_batches, replicas,
                                                trial < 3 ? nullptr : &chance);
            expect_command_result(step, step.orders(), BlockingRun::CommandResult::kFinished);
          }
        }
      }
    }
  }
}

TEST(LaunchOrder, KeepsTheScheduleAndSendsAsSoonAsItCan) {
  const DeviceStep step = device_step(pb::ONE_F_ONE_B, 2, 2, 3);
  const LaunchOrders orders = step.orders();
  std::string text;
  for (const Launch& launch : orders[0]) {
    const bool is_forward = launch.task == task_id(0, Phase::kForward);
    if (launch.kind == Launch::Kind::kFire) {
      if (!is_forward && launch.task != task_id(0, Phase::kBackward)) continue;
      text += is_forward ? "F" : "B";
    } else {
      text += launch.kind == Launch::Kind::kSend ? "send" : "receive";
    }
    text += cat(launch.scope, " ");
  }
  EXPECT_EQ(text, "F0 send0 F1 send1 receive0 B0 F2 send2 receive1 B1 receive2 B2 ");
}

TEST(LaunchOrder, ReceivingOnDemandStallsOnceTensorsFlowBothWays) {
  const DeviceStep one_way = device_step(pb::GPIPE, 2, 2, 1);
  expect_command_result(one_way, receiving_on_demand(one_way.orders()),
                        BlockingRun::CommandResult::kFinished);
  for (int stages = 2; stages <= 8; ++stages) {
    const DeviceStep step = device_step(pb::ONE_F_ONE_B, stages, stages, 2 * stages);
    expect_command_result(step, receiving_on_demand(step.orders()),
                          BlockingRun::CommandResult::kStalled);
  }
}

TEST(LaunchOrder, SwappedReceivesGetEachOthersTensors) {
  const DeviceStep step = device_step(pb::GPIPE, 2, 2, 2);
  LaunchOrders orders = step.orders();
  const auto first = std::ranges::find(orders[1], Launch::Kind::kReceive, &Launch::kind);
  std::iter_swap(
      first, std::ranges::find(first + 1, orders[1].end(), Launch::Kind::kReceive, &Launch::kind));
  expect_command_result(step, orders, BlockingRun::CommandResult::kMixedUp);
}

TEST(LaunchOrder, AReplicaThatLeavesOutAFiringStallsTheOthers) {
  const DeviceStep step = device_step(pb::ONE_F_ONE_B, 2, 2, 2, 2);
  LaunchOrders orders = step.orders();
  const int64_t backward = task_in_copy(task_id(1, Phase::kBackward), step.mesh, {1});
  orders[3].erase(std::ranges::find(orders[3], backward, &Launch::task));
  expect_command_result(step, orders, BlockingRun::CommandResult::kStalled);
}

TEST(LaunchOrder, ALoopAndAPersistentGraphAreRefused) {
  GraphBuilder builder(2);
  builder.task("again", pb::Task::COND);
  EXPECT_THAT(refusal_of([&] { launch_order(builder.graph, {}, {}); }),
              testing::HasSubstr("'again' loops"));
  builder.graph.set_is_persistent(true);
  EXPECT_THAT(refusal_of([&] { launch_order(builder.graph, {}, {}); }),
              testing::HasSubstr("persistent graph"));
}

}  // namespace
}  // namespace tugline
