#include "runtime/schedule/deadlock.h"

#include <algorithm>
#include <limits>
#include <map>
#include <span>

#include "runtime/base/error.h"
#include "runtime/schedule/simulation.h"
#include "runtime/schedule/validation.h"

namespace tugline {
namespace {

/// Tasks, by index, each of which waits for the next.
using Cycle = std::vector<std::pair<int, Wait>>;

bool settles(const pb::TaskGraph& graph) {
  Simulation simulation(graph);
  simulation.run();
  return simulation.has_settled();
}

/// Returns a cycle of waiting tasks, or an empty one if there is none.
Cycle find_cycle(const Simulation& stalled, const Topology& topology) {
  Cycle path;
  std::vector<bool> seen(topology.size());
  const std::function<bool(int)> search = [&](int task) {
    const auto again = std::ranges::find(path, task, &Cycle::value_type::first);
    if (again != path.end()) {
      path.erase(path.begin(), again);
      return true;
    }
    if (seen[task]) return false;
    seen[task] = true;
    for (const Wait& wait : stalled.rule(task).waits()) {
      path.emplace_back(task, wait);
      // A Source that lacks a credit on one edge still serves its others.
      if (wait.peer != kSourceId && search(topology.index_of(wait.peer))) return true;
      path.pop_back();
    }
    return false;
  };
  for (int task = 0; task < topology.size(); ++task) {
    if (topology.task(task).type() == pb::Task::SOURCE) seen[task] = true;
  }
  for (int task = 0; task < topology.size(); ++task) {
    if (search(task)) return path;
  }
  return {};
}

std::string describe(const Cycle& cycle, const Topology& topology) {
  std::string text = label(topology.task(cycle.front().first));
  for (const auto& [task, wait] : cycle) {
    text += cat(task == cycle.front().first ? "" : ", which", " waits for a ",
                wait.for_credit ? "credit" : "message", " from ",
                label(topology.task(topology.index_of(wait.peer))));
  }
  return text;
}

/// A Start's buffer is the size of its waves, and a Source always has one message in flight.
bool can_enlarge(const pb::Edge& edge, const Topology& topology) {
  const pb::Task::Type type = topology.task(topology.index_of(edge.source())).type();
  return edge.credits() > 0 && type != pb::Task::START && type != pb::Task::SOURCE;
}

/// Sets the edge to the fewest credits above `too_few` that complete `trial`, and returns them.
int fewest_credits(pb::TaskGraph& trial, int edge, int too_few) {
  auto suffices = [&](int credits) {
    trial.mutable_edges(edge)->set_credits(credits);
    return settles(trial);
  };
  int enough = 2 * too_few;
  while (!suffices(enough)) too_few = std::exchange(enough, 2 * enough);
  while (enough - too_few > 1) {
    const int middle = too_few + (enough - too_few) / 2;
    (suffices(middle) ? enough : too_few) = middle;
  }
  trial.mutable_edges(edge)->set_credits(enough);
  return enough;
}

/// Gives `edges` of `trial` their limits from `graph`, or else the smallest that avoid a deadlock.
/// Most edges can keep their limits, so it tries them all at once, and then bisects.
void restore_limits(const pb::TaskGraph& graph, std::span<const int> edges, pb::TaskGraph& trial,
                    std::map<int, int>& enlarged) {
  for (const int i : edges) trial.mutable_edges(i)->set_credits(graph.edges(i).credits());
  if (settles(trial)) return;
  if (edges.size() == 1) {
    enlarged[edges[0]] = fewest_credits(trial, edges[0], graph.edges(edges[0]).credits());
    return;
  }
  for (const int i : edges) trial.mutable_edges(i)->set_credits(-1);
  restore_limits(graph, edges.first(edges.size() / 2), trial, enlarged);
  restore_limits(graph, edges.subspan(edges.size() / 2), trial, enlarged);
}

/// Removes all edges' limits, and restores each as far as the graph still completes. The cycle's
/// edges come last, so that they are the ones to grow if possible. Returns sizes by edge index.
std::optional<std::map<int, int>> sufficient_buffers(const pb::TaskGraph& graph,
                                                     const Topology& topology, const Cycle& cycle) {
  pb::TaskGraph trial = graph;
  std::vector<int> edges;
  for (int i = 0; i < graph.edges_size(); ++i) {
    if (!can_enlarge(graph.edges(i), topology)) continue;
    trial.mutable_edges(i)->set_credits(-1);
    edges.push_back(i);
  }
  if (!settles(trial)) return std::nullopt;
  std::ranges::stable_partition(edges, [&](int i) {
    return std::ranges::none_of(cycle, [&](const auto& step) {
      return topology.task(step.first).id() == graph.edges(i).source() &&
             step.second.peer == graph.edges(i).target();
    });
  });

  std::map<int, int> enlarged;
  restore_limits(graph, edges, trial, enlarged);
  return enlarged;
}

/// Reports a graph that no buffer size can fix, because its message counts do not match.
[[noreturn]] void refuse_leftovers(pb::TaskGraph graph, const Topology& topology) {
  for (pb::Edge& edge : *graph.mutable_edges()) {
    if (can_enlarge(edge, topology)) edge.set_credits(-1);
  }
  Simulation simulation(graph);
  simulation.run();
  // A stuck task also blocks those before it, so the last one is the cause.
  const auto& order = topology.order();
  const int stuck = *std::find_if(order.rbegin(), order.rend(),
                                  [&](int task) { return !simulation.rule(task).is_settled(); });
  const pb::Task& task = topology.task(stuck);
  const int64_t firings = simulation.firings(stuck);
  const std::vector<Wait> waits = simulation.rule(stuck).waits();
  std::string cause = "its upstreams send messages for different micro-steps";
  if (const Cycle cycle = find_cycle(simulation, topology); !cycle.empty()) {
    cause = cat(describe(cycle, topology), ". Make the waves of the Start fit");
  } else if (firings % std::max(task.send_down_per_steps(), 1) != 0) {
    cause = cat("that is no multiple of its send_down_per_steps, ", task.send_down_per_steps());
  } else if (!waits.empty()) {
    cause = cat("it then waits for a ", waits[0].for_credit ? "credit" : "message", " that ",
                label(topology.task(topology.index_of(waits[0].peer))), " never sends");
  }
  throw Error(pb::Failure::CONFIG, "the graph would stall, whatever its buffers: ", label(task),
              " fires ", firings, " times in a run of ", graph.micro_steps(), " micro-steps, and ",
              cause);
}

[[noreturn]] void refuse_stall(const pb::TaskGraph& graph, const Topology& topology,
                               const Simulation& stalled) {
  const Cycle cycle = find_cycle(stalled, topology);
  const auto enlarged = sufficient_buffers(graph, topology, cycle);
  if (!enlarged) refuse_leftovers(graph, topology);
  std::string advice;
  for (const auto& [index, credits] : *enlarged) {
    const pb::Edge& edge = graph.edges(index);
    advice += cat(advice.empty() ? "" : ", and ", "the buffer from ",
                  label(topology.task(topology.index_of(edge.source()))), " to ",
                  label(topology.task(topology.index_of(edge.target()))), " from ", edge.credits(),
                  " to ", credits);
  }
  throw Error(pb::Failure::CONFIG, "the graph would stall",
              cycle.empty() ? "" : ": " + describe(cycle, topology), ". Enlarge ", advice);
}

}  // namespace

pb::TaskGraph checked_graph(pb::TaskGraph graph, int ranks) {
  validate(graph, ranks);
  add_source_and_sink(graph);
  const Topology topology(graph);
  validate_loop_bodies(topology);
  Simulation simulation(graph);
  simulation.run();
  if (!simulation.has_settled()) refuse_stall(graph, topology, simulation);

  for (int i = 0; i < topology.size(); ++i) {
    const pb::Task& task = topology.task(i);
    const bool is_end = task.type() == pb::Task::SOURCE || task.type() == pb::Task::SINK;
    if (is_end || simulation.firings(i) >= task.max_run_times()) continue;
    throw Error(pb::Failure::CONFIG, "the graph would stall: ", label(task), " has max_run_times ",
                task.max_run_times(), ", but a run of ", graph.micro_steps(),
                " micro-steps fires it only ", simulation.firings(i), " times");
  }
  // A task sends as many messages on one edge as on any other.
  std::map<int64_t, int> sink_edges;
  auto is_to_sink = [&](const pb::Edge& edge) {
    return topology.task(topology.index_of(edge.target())).type() == pb::Task::SINK;
  };
  for (const pb::Edge& edge : graph.edges()) sink_edges[edge.source()] += is_to_sink(edge) ? 1 : 0;
  for (pb::Edge& edge : *graph.mutable_edges()) {
    if (!is_to_sink(edge)) continue;
    edge.set_messages(simulation.messages_to_sink(topology.index_of(edge.source())) /
                      sink_edges[edge.source()]);
  }
  return graph;
}

}  // namespace tugline
