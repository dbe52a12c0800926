#include "runtime/schedule/launch_order.h"

#include <algorithm>
#include <deque>
#include <map>

#include "runtime/base/error.h"
#include "runtime/schedule/simulation.h"

namespace tugline {
namespace {

void require_fixed_order(const pb::TaskGraph& graph) {
  if (graph.is_persistent())
    throw Error(pb::Failure::CONFIG, "a persistent graph has no fixed order of transfers");
  for (const pb::Task& task : graph.tasks()) {
    if (task.type() != pb::Task::COND) continue;
    throw Error(pb::Failure::CONFIG, "the graph has no fixed order of transfers, because ",
                label(task), " loops as often as its data says");
  }
}

/// Mirrors a simulation on its own copy of the rules, to learn which messages each firing sends.
class MessageTracker {
 public:
  explicit MessageTracker(const pb::TaskGraph& graph) {
    for (const pb::Task& task : graph.tasks()) rules_[task.id()] = FiringRule::make(task, graph);
    for (const pb::Task& task : graph.tasks()) {
      if (task.type() == pb::Task::SOURCE) deliver(task.id(), {task.id(), pb::START, 0});
    }
  }

  std::vector<TaskSignal> fire(int64_t task) {
    Effects effects;
    rules_.at(task)->fired(false, effects);
    for (const TaskSignal& sent : effects.signals) deliver(task, sent);
    std::erase_if(effects.signals, [](const TaskSignal& sent) { return !sent.is_data(); });
    return std::move(effects.signals);
  }

 private:
  void deliver(int64_t first_sender, const TaskSignal& first) {
    for (std::deque queue{std::pair(first_sender, first)}; !queue.empty(); queue.pop_front()) {
      const auto [sender, sent] = queue.front();
      Effects effects;
      rules_.at(sent.target)->on(sender, sent.signal, sent.scope, effects);
      for (const TaskSignal& next : effects.signals) queue.emplace_back(sent.target, next);
    }
  }

  std::map<int64_t, std::unique_ptr<FiringRule>> rules_;
};

struct TimedLaunch {
  double time;
  int rank;
  Launch launch;
};

}  // namespace

bool has_fixed_order(const pb::TaskGraph& graph) {
  return !graph.is_persistent() &&
         std::ranges::count(graph.tasks(), pb::Task::COND, &pb::Task::type) == 0;
}

std::set<std::pair<int64_t, int64_t>> crossing_edges(const pb::TaskGraph& graph) {
  std::map<int64_t, int> rank_of;
  for (const pb::Task& task : graph.tasks()) rank_of[task.id()] = task.rank();
  std::set<std::pair<int64_t, int64_t>> edges;
  for (const pb::Edge& edge : graph.edges()) {
    // Each rank has its own copy of a Source or a Sink that was added for the user.
    if (std::min(edge.source(), edge.target()) >= 0 &&
        rank_of.at(edge.source()) != rank_of.at(edge.target()))
      edges.emplace(edge.source(), edge.target());
  }
  return edges;
}

std::vector<double> nominal_seconds(const pb::TaskGraph& graph) {
  std::set<std::string> parts;
  for (const pb::Task& task : graph.tasks()) parts.insert(task.part());
  std::vector<double> seconds;
  for (const pb::Task& task : graph.tasks()) {
    constexpr std::string_view kBackward = "backward";
    const std::string& part = task.part();
    // The gradients of the weights are half of a backward pass.
    const bool is_whole_backward =
        part.starts_with(kBackward) && !parts.contains("weights" + part.substr(kBackward.size()));
    seconds.push_back(task.in_minibatch_scope() ? 0 : is_whole_backward ? 2 : 1);
  }
  return seconds;
}

std::vector<std::vector<Launch>> launch_order(const pb::TaskGraph& graph,
                                              const std::set<std::pair<int64_t, int64_t>>& channels,
                                              const std::vector<double>& seconds) {
  using enum Launch::Kind;
  require_fixed_order(graph);
  std::map<int64_t, int> rank_of;
  int ranks = 0;
  for (const pb::Task& task : graph.tasks()) {
    rank_of[task.id()] = task.rank();
    ranks = std::max(ranks, task.rank() + 1);
  }

  MessageTracker tracker(graph);
  std::vector<TimedLaunch> sequence;
  Simulation simulation(graph, seconds);
  simulation.run([&](const Simulation::Event& event) {
    const pb::Task& task = graph.tasks(event.task);
    sequence.push_back({event.begin,
                        task.rank(),
                        {.kind = kFire,
                         .task = task.id(),
                         .scope = event.firing.scope,
                         .runs_ops = event.firing.runs_ops}});
    for (const TaskSignal& message : tracker.fire(task.id())) {
      const int peer = rank_of.at(message.target);
      if (peer == task.rank() || !channels.contains({task.id(), message.target})) continue;
      sequence.push_back(
          {event.end, task.rank(), {kSend, task.id(), message.scope, message.target, peer}});
      sequence.push_back(
          {event.end, peer, {kReceive, task.id(), message.scope, message.target, task.rank()}});
    }
  });
  TUGLINE_CHECK(simulation.has_settled(), "the order of a graph that stalls was asked for");

  // Firings were observed as they ended, but a rank launches one before the receives during it.
  std::ranges::stable_sort(sequence, {}, &TimedLaunch::time);
  std::vector<std::vector<Launch>> orders(ranks);
  for (const TimedLaunch& entry : sequence) orders[entry.rank].push_back(entry.launch);
  return orders;
}

std::vector<Launch> firing_order(const pb::TaskGraph& graph, int rank) {
  return std::move(launch_order(graph, {}, nominal_seconds(graph)).at(rank));
}

}  // namespace tugline
