#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/schedule/firing.h"
#include "runtime/schedule/topology.h"

namespace tugline {

/// Writes a graph by the names of its tasks. A task that an edge names first is a Compute.
class GraphBuilder {
 public:
  explicit GraphBuilder(int micro_steps) { graph.set_micro_steps(micro_steps); }
  explicit GraphBuilder(pb::TaskGraph start) : graph(std::move(start)) {}

  pb::Task& task(const std::string& name, pb::Task::Type type = pb::Task::COMPUTE) {
    for (pb::Task& known : *graph.mutable_tasks()) {
      if (known.name() == name) return known;
    }
    const int64_t id =
        graph.tasks().empty() ? 0 : std::ranges::max(graph.tasks(), {}, &pb::Task::id).id() + 1;
    pb::Task& made = *graph.add_tasks();
    made.set_id(id);
    made.set_name(name);
    made.set_type(type);
    return made;
  }

  /// Adds the edge, or changes it.
  void edge(const std::string& from, const std::string& to, int credits = 2,
            pb::Edge::Depend depend = pb::Edge::NORMAL) {
    const int64_t source = task(from).id();
    const int64_t target = task(to).id();
    for (pb::Edge& known : *graph.mutable_edges()) {
      if (known.source() == source && known.target() == target) return known.set_credits(credits);
    }
    add_edge(graph, source, target, credits).set_depend(depend);
  }

  void chain(const std::vector<std::string>& names, int credits = 2) {
    for (size_t i = 1; i < names.size(); ++i) edge(names[i - 1], names[i], credits);
  }

  pb::TaskGraph graph;
};

/// The message of the CONFIG error that `work` throws, if it does.
inline std::string refusal_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    EXPECT_EQ(error.failure().kind(), pb::Failure::CONFIG) << error.what();
    return error.what();
  }
  return "";
}

/// One run of the real firing rules, laid out as in a job: each rank has its own Source and Sink,
/// and each pair of tasks a queue. A seed picks what is delivered or fires next. It keeps its own
/// count of every buffer, and shares nothing with `Simulation`.
class ShuffledRun {
 public:
  struct Fired {
    std::string name;
    int scope;
    bool ran_ops;
    /// What a Cond read.
    bool condition;
  };
  /// Replaces a task's ops, and returns a Cond's condition.
  using Ops = std::function<bool(const pb::Task&, int scope)>;

  /// The graph must have its Source and Sink.
  ShuffledRun(const pb::TaskGraph& graph, uint64_t seed, Ops ops = {})
      : micro_steps_(graph.micro_steps()), ops_(std::move(ops)) {
    lay_out(graph);
    std::mt19937_64 chance(seed);
    // Some runs favour the newest or the oldest move, which starves parts of the graph.
    const uint64_t bias = chance() % 3;
    while (!agenda_.empty()) {
      size_t pick = chance() % agenda_.size();
      if (bias > 0 && chance() % 8 > 0) pick = bias == 1 ? 0 : agenda_.size() - 1;
      const auto [from, to] = agenda_[pick];
      agenda_.erase(agenda_.begin() + static_cast<ptrdiff_t>(pick));
      from ? deliver(*from, to) : fire(to);
    }
  }

  /// Whether every Source has sent all its messages, and no task has kept one.
  bool drained() const {
    return std::ranges::all_of(buffers_, [&](const auto& entry) {
      const Node& sender = nodes_.at(entry.first.first);
      const Buffer& buffer = entry.second;
      const int interval = std::max(sender.task.send_down_per_steps(), 1);
      if (buffer.held > 0) return false;
      if (sender.task.type() == pb::Task::SOURCE) return buffer.sent == micro_steps_;
      return sender.task.type() == pb::Task::COND || buffer.sent * interval == sender.firings;
    });
  }

  bool every_sink_finished_once() const {
    return std::ranges::all_of(nodes_, [](const auto& entry) {
      return entry.second.finishes == (entry.second.task.type() == pb::Task::SINK ? 1 : 0);
    });
  }

  std::vector<int> scopes_of(const std::string& name, bool only_with_ops = false) const {
    std::vector<int> scopes;
    for (const Fired& each : fired) {
      if (each.name == name && (each.ran_ops || !only_with_ops)) scopes.push_back(each.scope);
    }
    return scopes;
  }

  std::vector<Fired> fired;

 private:
  /// A rank and a task.
  using Address = std::pair<int, int64_t>;
  struct Node {
    pb::Task task;
    std::unique_ptr<FiringRule> rule;
    bool is_on_agenda = false;
    int firings = 0;
    int finishes = 0;
  };
  struct Buffer {
    int size;
    int held = 0;
    int sent = 0;
  };

  void lay_out(const pb::TaskGraph& graph) {
    int ranks = 0;
    for (const pb::Task& task : graph.tasks()) {
      rank_of_[task.id()] = task.rank();
      ranks = std::max(ranks, task.rank() + 1);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      const pb::TaskGraph local = local_graph(graph, rank);
      for (const pb::Task& task : local.tasks()) {
        const Address address(rank, task.id());
        nodes_[address] = {task, FiringRule::make(task, local)};
        if (task.type() == pb::Task::SOURCE) post(address, {task.id(), pb::START, 0});
      }
      for (const pb::Edge& edge : local.edges()) {
        buffers_[{find(edge.source(), rank), find(edge.target(), rank)}] = {edge.credits()};
      }
    }
  }

  Address find(int64_t task, int asking_rank) const {
    return {task < 0 ? asking_rank : rank_of_.at(task), task};
  }

  void deliver(Address from, Address to) {
    std::deque<TaskSignal>& queue = queues_[{from, to}];
    Effects effects;
    nodes_.at(to).rule->on(from.second, queue.front().signal, queue.front().scope, effects);
    queue.pop_front();
    apply(to, effects);
  }

  void fire(Address address) {
    Node& node = nodes_.at(address);
    const Firing firing = node.rule->ready().value();
    const bool condition = ops_ && firing.runs_ops && ops_(node.task, firing.scope);
    fired.push_back({node.task.name(), firing.scope, firing.runs_ops, condition});
    ++node.firings;
    node.is_on_agenda = false;
    Effects effects;
    node.rule->fired(condition, effects);
    apply(address, effects);
  }

  void apply(Address address, const Effects& effects) {
    Node& node = nodes_.at(address);
    node.finishes += effects.finished ? 1 : 0;
    for (const TaskSignal& sent : effects.signals) {
      const Address peer = find(sent.target, address.first);
      if (sent.is_data()) {
        Buffer& buffer = buffers_.at({address, peer});
        ++buffer.sent;
        ++buffer.held;
        EXPECT_TRUE(buffer.size < 0 || buffer.held <= buffer.size) << node.task.name();
      } else {
        EXPECT_GE(--buffers_.at({peer, address}).held, 0) << node.task.name();
      }
      post(address, sent);
    }
    if (node.rule->ready() && !std::exchange(node.is_on_agenda, true)) {
      agenda_.emplace_back(std::nullopt, address);
    }
  }

  void post(Address from, const TaskSignal& sent) {
    const Address to = find(sent.target, from.first);
    queues_[{from, to}].push_back(sent);
    agenda_.emplace_back(from, to);
  }

  int micro_steps_;
  Ops ops_;
  std::map<int64_t, int> rank_of_;
  std::map<Address, Node> nodes_;
  std::map<std::pair<Address, Address>, Buffer> buffers_;
  std::map<std::pair<Address, Address>, std::deque<TaskSignal>> queues_;
  /// A delivery from the head of a queue or, with no sender, a firing.
  std::vector<std::pair<std::optional<Address>, Address>> agenda_;
};

}  // namespace tugline
