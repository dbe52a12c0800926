#include "runtime/graphs/router.h"

#include <algorithm>
#include <limits>

#include "runtime/base/error.h"

namespace tugline {

Router::Router(const Topology& topology, const Variables& variables,
               const std::vector<ir::Graph>& bodies)
    : topology_(topology), variables_(variables), writers_(variables.size()) {
  for (int task = 0; task < std::ssize(bodies); ++task) {
    for (const int variable : bodies[task].definitions()) {
      for (std::optional writer = task; writer; writer = topology.loop_of(*writer)) {
        writers_[variable].insert(*writer);
      }
    }
  }
}

std::vector<int> Router::nearest_writers(int variable, std::optional<int> task,
                                         bool inclusive) const {
  std::vector<int> earlier;
  for (const int writer : writers_[variable]) {
    const bool counts = task ? topology_.precedes(writer, *task) || (inclusive && writer == *task)
                             : !topology_.loop_of(writer);
    if (counts) earlier.push_back(writer);
  }
  std::vector<int> nearest;
  std::ranges::copy_if(earlier, std::back_inserter(nearest), [&](int writer) {
    return std::ranges::none_of(earlier,
                                [&](int other) { return topology_.precedes(writer, other); });
  });
  return nearest;
}

void Router::provide(int variable, int task, bool is_required) {
  const std::optional needed_by = is_required ? std::optional(task) : std::nullopt;
  // A Cond also reads the value from the previous iteration.
  bring(variable, task, topology_.task(task).type() == pb::Task::COND, needed_by);
}

void Router::forward(int variable, int task, int next) {
  bring(variable, task, true, task);
  cross(variable, task, next);
}

void Router::bring_out_of_loops(int variable) {
  for (const int writer : last_writers(variable)) {
    if (topology_.task(writer).type() == pb::Task::COND) close_loop(variable, writer, std::nullopt);
  }
}

void Router::bring(int variable, int task, bool inclusive, std::optional<int> needed_by) {
  const std::vector<int> writers = nearest_writers(variable, task, inclusive);
  if (writers.empty()) {
    std::optional<int>& reader = inputs_[{rank_of(task), variable}];
    if (!reader) reader = needed_by;
    return;
  }
  if (writers.size() > 1) {
    throw Error(pb::Failure::CONFIG, label(topology_.task(task)), " reads '",
                variables_[variable].name(), "', which ", label(topology_.task(writers[0])),
                " and ", label(topology_.task(writers[1])),
                " write in no fixed order; join them with an edge, or rename one");
  }
  const int writer = writers[0];
  if (topology_.task(writer).type() == pb::Task::COND) {
    // After the loop, a value from its body will do.
    const bool is_inside = writer == task || topology_.is_in_loop(task, writer);
    close_loop(variable, writer, is_inside ? needed_by : std::nullopt);
  }
  relay(variable, writer, task);
}

void Router::close_loop(int variable, int cond, std::optional<int> needed_by) {
  if (!closed_loops_.emplace(variable, cond, needed_by.has_value()).second) return;
  bring(variable, cond, false, needed_by);
  const int tail = topology_.tail_of(cond);
  bring(variable, tail, true, std::nullopt);
  cross(variable, tail, cond);
}

/// Sends the variable along the path that changes rank least often.
void Router::relay(int variable, int from, int to) {
  if (rank_of(from) == rank_of(to)) return;
  constexpr int kUnreached = std::numeric_limits<int>::max();
  std::vector<int> crossings(topology_.size(), kUnreached);
  std::vector<int> previous(topology_.size());
  crossings[from] = 0;
  for (const int task : topology_.order()) {
    for (const int before : topology_.upstream(task)) {
      if (crossings[before] == kUnreached) continue;
      const int count = crossings[before] + (rank_of(before) == rank_of(task) ? 0 : 1);
      if (count >= crossings[task]) continue;
      crossings[task] = count;
      previous[task] = before;
    }
  }
  // The value only has to reach the rank, because a rank's tasks share their scopes.
  int arrival = to;
  for (int task = to; task != from; task = previous[task]) {
    if (rank_of(task) == rank_of(to)) arrival = task;
  }
  for (int task = arrival; task != from; task = previous[task])
    cross(variable, previous[task], task);
}

void Router::cross(int variable, int from, int to) {
  if (rank_of(from) != rank_of(to)) channels_[{from, to}].insert(variable);
}

}  // namespace tugline
