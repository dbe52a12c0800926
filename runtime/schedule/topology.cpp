#include "runtime/schedule/topology.h"

#include <algorithm>
#include <set>

#include "runtime/base/error.h"

namespace tugline {

pb::Edge& add_edge(pb::TaskGraph& graph, int64_t source, int64_t target, int credits) {
  pb::Edge& edge = *graph.add_edges();
  edge.set_source(source);
  edge.set_target(target);
  edge.set_credits(credits);
  return edge;
}

std::string label(const pb::Task& task) {
  return task.name().empty() ? cat("task ", task.id()) : cat("'", task.name(), "'");
}

void add_source_and_sink(pb::TaskGraph& graph) {
  std::set<int64_t> has_upstream;
  std::set<int64_t> has_downstream;
  std::set<int64_t> has_exit;
  for (const pb::Edge& edge : graph.edges()) {
    if (edge.depend() != pb::Edge::LOOP) has_upstream.insert(edge.target());
    if (edge.depend() == pb::Edge::STOP_LOOP) has_exit.insert(edge.source());
    has_downstream.insert(edge.source());
  }
  for (const pb::Task& task : graph.tasks()) {
    const bool is_cond = task.type() == pb::Task::COND;
    if (task.type() != pb::Task::SOURCE && !has_upstream.contains(task.id())) {
      add_edge(graph, kSourceId, task.id(), -1);
    }
    if (task.type() != pb::Task::SINK &&
        !(is_cond ? has_exit : has_downstream).contains(task.id())) {
      add_edge(graph, task.id(), kSinkId, -1)
          .set_depend(is_cond ? pb::Edge::STOP_LOOP : pb::Edge::NORMAL);
    }
  }
  for (const int64_t id : {kSourceId, kSinkId}) {
    pb::Task& task = *graph.add_tasks();
    task.set_id(id);
    task.set_name(id == kSourceId ? "source" : "sink");
    task.set_type(id == kSourceId ? pb::Task::SOURCE : pb::Task::SINK);
  }
}

pb::TaskGraph local_graph(const pb::TaskGraph& graph, int rank) {
  std::set<int64_t> own;
  for (const pb::Task& task : graph.tasks()) {
    if (task.id() >= 0 && task.rank() == rank) own.insert(task.id());
  }
  pb::TaskGraph local;
  local.set_micro_steps(graph.micro_steps());
  local.set_is_persistent(graph.is_persistent());
  std::set<int64_t> ends;
  for (const pb::Edge& edge : graph.edges()) {
    if (!own.contains(edge.source()) && !own.contains(edge.target())) continue;
    *local.add_edges() = edge;
    ends.insert(std::min(edge.source(), edge.target()));
  }
  for (const pb::Task& task : graph.tasks()) {
    if ((task.id() < 0 ? ends : own).contains(task.id())) *local.add_tasks() = task;
  }
  return local;
}

Topology::Topology(const pb::TaskGraph& graph)
    : graph_(graph), upstream_(graph.tasks_size()), loops_(graph.tasks_size()) {
  for (int i = 0; i < size(); ++i) indices_[task(i).id()] = i;
  for (const pb::Edge& edge : graph.edges()) {
    const int source = index_of(edge.source());
    const int target = index_of(edge.target());
    if (edge.depend() == pb::Edge::LOOP) {
      tails_[target] = source;
    } else {
      upstream_[target].push_back(source);
    }
  }
  sort();
  find_loops();
}

bool Topology::is_in_loop(int task, int cond) const {
  auto loop = loops_[task];
  while (loop && *loop != cond) loop = loops_[*loop];
  return loop.has_value();
}

void Topology::sort() {
  std::vector<std::vector<int>> downstream(size());
  std::vector<int> unsorted_upstreams(size());
  for (int i = 0; i < size(); ++i) {
    for (const int before : upstream_[i]) downstream[before].push_back(i);
    unsorted_upstreams[i] = static_cast<int>(upstream_[i].size());
    if (upstream_[i].empty()) order_.push_back(i);
  }
  ancestors_.assign(size(), boost::dynamic_bitset<>(size()));
  for (size_t done = 0; done < order_.size(); ++done) {
    const int current = order_[done];
    for (const int next : downstream[current]) {
      ancestors_[next] |= ancestors_[current];
      ancestors_[next].set(current);
      if (--unsorted_upstreams[next] == 0) order_.push_back(next);
    }
  }
  if (std::ssize(order_) < size()) refuse_cycle(unsorted_upstreams);
}

void Topology::refuse_cycle(const std::vector<int>& unsorted_upstreams) const {
  auto is_unsorted = [&](int index) { return unsorted_upstreams[index] > 0; };
  int current = 0;
  while (!is_unsorted(current)) ++current;
  std::vector<int> path;
  while (std::ranges::find(path, current) == path.end()) {
    path.push_back(current);
    current = *std::ranges::find_if(upstream_[current], is_unsorted);
  }
  std::string cycle = label(task(current));
  for (auto step = std::ranges::find(path, current) + 1; step != path.end(); ++step) {
    cycle += cat(" waits for ", label(task(*step)), ", which");
  }
  throw Error(pb::Failure::CONFIG, "the graph would stall, whatever its buffers: ", cycle,
              " waits for ", label(task(current)),
              ". Remove one of these edges, or close the cycle with a Cond and a LOOP edge");
}

void Topology::find_loops() {
  std::set<std::pair<int, int>> exits;
  for (const pb::Edge& edge : graph_.edges()) {
    if (edge.depend() != pb::Edge::STOP_LOOP) continue;
    exits.emplace(index_of(edge.source()), index_of(edge.target()));
  }
  auto loop_between = [&](int from, int to) {
    return tails_.contains(from) && !exits.contains({from, to}) ? from : loops_[from];
  };
  for (const int current : order_) {
    for (const int before : upstream_[current]) {
      const auto loop = loop_between(before, current);
      if (loop && task(current).type() == pb::Task::SINK) {
        throw Error(pb::Failure::CONFIG, label(task(before)), " is in the loop of ",
                    label(task(*loop)), " and leads nowhere; give it an edge to the loop's tail");
      }
      if (before == upstream_[current].front()) loops_[current] = loop;
      if (loop == loops_[current]) continue;
      throw Error(pb::Failure::CONFIG, label(task(current)),
                  " has upstreams inside and outside the loop of ",
                  label(task(loop ? *loop : *loops_[current])),
                  "; all edges into and out of a loop go through its Cond");
    }
  }
  for (const auto& [cond, tail] : tails_) {
    if (loops_[tail] == cond) continue;
    throw Error(pb::Failure::CONFIG, "the LOOP edge of ", label(task(cond)), " comes from ",
                label(task(tail)), ", which is not in its loop");
  }
}

}  // namespace tugline
