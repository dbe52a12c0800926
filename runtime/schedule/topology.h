#pragma once

#include <boost/dynamic_bitset.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "messages/task.pb.h"

namespace tugline {

/// The ids of the Source and the Sink that `add_source_and_sink` adds. Each rank runs its own pair.
inline constexpr int64_t kSourceId = -1;
inline constexpr int64_t kSinkId = -2;

/// Puts a Source before each task that has no upstream, and a Sink after each with no downstream.
void add_source_and_sink(pb::TaskGraph& graph);

/// Returns the tasks of `rank` and their edges, from a graph that has its Source and Sink.
pb::TaskGraph local_graph(const pb::TaskGraph& graph, int rank);

pb::Edge& add_edge(pb::TaskGraph& graph, int64_t source, int64_t target, int credits);

/// Returns the name of a task for error messages.
std::string label(const pb::Task& task);

/// The partial order of a graph's tasks, by index, without the loops' back edges. It points into
/// the graph, which must outlive it.
class Topology {
 public:
  /// Throws a CONFIG error for a cycle that no Cond closes, and for an edge into or out of a loop
  /// that bypasses its Cond.
  explicit Topology(const pb::TaskGraph& graph);

  int size() const { return graph_.tasks_size(); }
  const pb::Task& task(int index) const { return graph_.tasks(index); }
  int index_of(int64_t id) const { return indices_.at(id); }

  /// Returns the tasks in topological order.
  const std::vector<int>& order() const { return order_; }
  const std::vector<int>& upstream(int task) const { return upstream_[task]; }
  bool precedes(int earlier, int later) const { return ancestors_[later][earlier]; }

  /// The Cond of the innermost loop whose body holds the task.
  std::optional<int> loop_of(int task) const { return loops_[task]; }
  bool is_in_loop(int task, int cond) const;
  int tail_of(int cond) const { return tails_.at(cond); }

 private:
  void sort();
  [[noreturn]] void refuse_cycle(const std::vector<int>& unsorted_upstreams) const;
  void find_loops();

  const pb::TaskGraph& graph_;
  std::unordered_map<int64_t, int> indices_;
  std::vector<std::vector<int>> upstream_;
  std::vector<int> order_;
  std::vector<boost::dynamic_bitset<>> ancestors_;
  std::vector<std::optional<int>> loops_;
  std::unordered_map<int, int> tails_;
};

}  // namespace tugline
