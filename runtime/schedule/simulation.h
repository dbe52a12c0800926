#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "runtime/schedule/firing.h"
#include "runtime/schedule/topology.h"

namespace tugline {

/// Simulates one run of a graph on its real firing rules. Messages take no time. Each rank runs one
/// task at a time, and chooses as its compute thread would. Each loop runs once.
class Simulation {
 public:
  struct Event {
    /// An index into the graph's tasks.
    int task;
    Firing firing;
    double begin;
    double end;
  };
  using Observer = std::function<void(const Event&)>;

  /// The graph must have its Source and Sink, and must outlive this object. `seconds` is the
  /// duration of each task's ops, by index; if it is empty, all take no time.
  explicit Simulation(const pb::TaskGraph& graph, std::vector<double> seconds = {});

  /// Runs until no task can fire, and returns the simulated time.
  double run(const Observer& observe = {});

  /// Whether every message has been passed on.
  bool has_settled() const;
  const FiringRule& rule(int task) const { return *tasks_[task].rule; }
  int64_t firings(int task) const { return tasks_[task].firings; }
  /// How many messages a task has sent to a Sink.
  int messages_to_sink(int task) const { return tasks_[task].messages_to_sink; }

 private:
  struct Task {
    std::unique_ptr<FiringRule> rule;
    bool is_queued = false;
    int64_t firings = 0;
    int messages_to_sink = 0;
    /// Only a Cond uses this.
    std::set<int> scopes_in_loop = {};
  };
  struct Rank {
    std::set<PriorityKey> waiting;
    std::optional<Event> running;
  };

  void deliver_all();
  void advance(int task);
  void fire(const Event& event);
  void post(int sender);

  const pb::TaskGraph& graph_;
  std::vector<double> seconds_;
  std::unordered_map<int64_t, int> indices_;
  std::vector<Task> tasks_;
  std::vector<Rank> ranks_;
  /// The undelivered messages, each with the index of its sender.
  std::deque<std::pair<int, TaskSignal>> queue_;
  Effects effects_;
  Observer observe_;
  double now_ = 0;
};

}  // namespace tugline
