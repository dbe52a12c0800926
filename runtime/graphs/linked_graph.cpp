#include "runtime/graphs/linked_graph.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/compiler/cost/estimate.h"
#include "runtime/compiler/partition/splitter.h"
#include "runtime/compiler/passes/liveness.h"
#include "runtime/graphs/declared_graph.h"

namespace tugline {
namespace {

const pb::Body& body_of(const pb::Task& task, const JoinedPrograms& joined) {
  const auto body = joined.bodies().find(task.id());
  return body == joined.bodies().end() ? pb::Body::default_instance() : body->second;
}

std::vector<ir::Graph> analyse_bodies(const pb::TaskGraph& graph, const JoinedPrograms& joined) {
  std::vector<ir::Graph> bodies;
  for (const pb::Task& task : graph.tasks())
    bodies.emplace_back(body_of(task, joined), joined.variables());
  return bodies;
}

}  // namespace

LinkedGraph::LinkedGraph(const std::vector<pb::CarrierSpec>& specs, int ranks)
    : has_one_caller_(specs.size() == 1),
      graph_(declared_graph(specs, ranks)),
      topology_(graph_),
      joined_(specs),
      bodies_(analyse_bodies(graph_, joined_)),
      router_(topology_, joined_.variables(), bodies_),
      layouts_(ranks) {
  for (int task = 0; task < topology_.size(); ++task) {
    for (const int read : reads_of(task)) {
      if (is_persistent(variable(read))) state_users_[read].ranks.insert(rank_of(task));
    }
    for (const int written : bodies_[task].definitions()) {
      if (!is_persistent(variable(written))) continue;
      state_users_[written].ranks.insert(rank_of(task));
      state_users_[written].writing_tasks.insert(task);
    }
  }
  route(specs);
  lay_out_feeds();
  lay_out_state();
  lay_out_outputs();
}

std::vector<int> LinkedGraph::reads_of(int task) const {
  std::vector<int> reads = bodies_[task].live_ins();
  const pb::Body& body = body_of(topology_.task(task), joined_);
  if (body.has_condition()) reads.push_back(body.condition());
  return reads;
}

/// Whether each rank that uses the state needs only its own copy.
bool LinkedGraph::is_private(int state) const {
  const Users& users = state_users_.at(state);
  if (users.ranks.size() == 1 || users.writing_tasks.empty()) return true;
  if (has_one_caller_) return false;
  // Separate callers may each have their own model, or replicas that all make the same updates.
  std::map<int, std::vector<std::string>> writes_by_rank;
  for (const int task : users.writing_tasks) {
    for (const pb::Op& op : body_of(topology_.task(task), joined_).ops()) {
      if (std::ranges::count(changes_of(op), state) > 0)
        writes_by_rank[rank_of(task)].push_back(op.type());
    }
  }
  return !joined_.has_one_origin(state) || std::ranges::all_of(users.ranks, [&](int rank) {
    return writes_by_rank[rank] == writes_by_rank[*users.ranks.begin()];
  });
}

/// State is only sent downstream, so it can never pass from one micro-step to the next.
void LinkedGraph::check_shared_state(int state) const {
  const Users& users = state_users_.at(state);
  const int steps = graph_.micro_steps();
  for (const int writer : users.writing_tasks) {
    const pb::Task& task = topology_.task(writer);
    if (steps == 1 || (task.run_per_steps() == steps && task.run_at_offset() == steps - 1))
      continue;
    const int other =
        *std::ranges::find_if(users.ranks, [&](int rank) { return rank != task.rank(); });
    throw Error(pb::Failure::CONFIG, label(task), " changes '", variable(state).name(),
                "' on rank ", task.rank(), " before the last micro-step, and rank ", other,
                " uses it too; put all its ops on one rank");
  }
}

void LinkedGraph::route(const std::vector<pb::CarrierSpec>& specs) {
  std::set<int> local_state;
  for (const auto& [state, users] : state_users_) {
    is_private(state) ? static_cast<void>(local_state.insert(state)) : check_shared_state(state);
  }
  for (const int task : topology_.order()) {
    for (const int read : reads_of(task)) {
      if (!local_state.contains(read)) router_.provide(read, task);
    }
  }
  for (int index = 0; index < joined_.variables().size(); ++index) {
    const bool has_name = !variable(index).name().starts_with(kAnonymous);
    if (has_name && !local_state.contains(index)) router_.bring_out_of_loops(index);
  }
  for (const pb::CarrierSpec& spec : specs) {
    for (const pb::TaskSpec& task : spec.tasks()) {
      for (const std::string& name : task.sends()) {
        const auto index = joined_.find(name);
        if (!index || is_persistent(variable(*index))) {
          throw Error(pb::Failure::CONFIG, label(task.task()), " is to send '", name,
                      "', which is no variable of a micro-step");
        }
        for (const pb::Neighbour& neighbour : task.downstream()) {
          const int next = topology_.index_of(neighbour.id());
          router_.forward(*index, topology_.index_of(task.task().id()), next);
          delivered_.emplace(rank_of(next), *index);
        }
      }
    }
  }
}

void LinkedGraph::lay_out_feeds() {
  for (const auto& [place, reader] : router_.inputs()) {
    const int rank = place.first;
    const pb::Variable& input = variable(place.second);
    if (is_persistent(input)) continue;
    pb::ScopeLayout::Feed& feed = *layouts_[rank].add_feeds();
    *feed.mutable_variable() = input;
    for (pb::ScopeLayout& layout : layouts_) layout.add_inputs(input.name());
    if (reader) feed.set_reader(label(topology_.task(*reader)));
    feed.set_written(std::ranges::any_of(
        bodies_, [index = place.second](const ir::Graph& body) { return body.is_written(index); }));
  }
}

void LinkedGraph::lay_out_state() {
  for (const auto& [state, users] : state_users_) {
    const std::string& name = variable(state).name();
    pb::Variable described = variable(state);
    // Nothing would ever fill it.
    if (users.writing_tasks.empty()) described.set_lazy(false);
    for (const int rank : users.ranks) *layouts_[rank].add_state() = described;
    if (is_private(state)) {
      std::set<int> writing_ranks;
      for (const int task : users.writing_tasks) writing_ranks.insert(rank_of(task));
      for (const int rank : writing_ranks) layouts_[rank].add_changed(name);
      continue;
    }
    const std::vector<int> last = router_.last_writers(state);
    for (const int writer : last) {
      if (rank_of(writer) == rank_of(last[0])) continue;
      throw Error(pb::Failure::CONFIG, label(topology_.task(last[0])), " and ",
                  label(topology_.task(writer)), " change '", name,
                  "' on different ranks, in no fixed order; join them with an edge");
    }
    const int holder = rank_of(last.at(0));
    layouts_[holder].add_changed(name);
    shared_state_[name] = {holder};
    std::ranges::copy_if(users.ranks, std::back_inserter(shared_state_[name]),
                         [&](int rank) { return rank != holder; });
  }
}

void LinkedGraph::lay_out_outputs() {
  for (int index = 0; index < joined_.variables().size(); ++index) {
    const pb::Variable& output = variable(index);
    if (is_persistent(output) || output.name().starts_with(kAnonymous)) continue;
    const std::vector<int> last = router_.last_writers(index);
    for (int rank = 0; rank < std::ssize(layouts_); ++rank) {
      const auto here =
          std::ranges::count_if(last, [&](int task) { return rank_of(task) == rank; });
      const bool is_its_own = here == 1 && (last.size() == 1 || !has_one_caller_);
      if (is_its_own || (last.size() <= 1 && delivered_.contains({rank, index}))) {
        layouts_[rank].add_outputs(output.name());
      }
    }
  }
}

LinkedGraph::Place LinkedGraph::place_of(const std::string& name, int rank) const {
  auto refusal = [&](const auto&... reason) {
    return Error(pb::Failure::CONFIG, "cannot fetch '", name, "': ", reason...);
  };
  const auto index = joined_.find(name);
  if (!index) throw refusal("no task has that variable, or several programs have their own");
  if (is_persistent(variable(*index))) throw refusal("it is state, so read it from the scope");

  std::vector<int> last = router_.last_writers(*index);
  if (last.empty()) {
    for (const auto& [place, reader] : router_.inputs()) {
      if (place.second == *index) return {place.first, *index};
    }
    throw refusal("no task makes it");
  }
  auto is_elsewhere = [&](int task) { return rank_of(task) != rank; };
  if (!has_one_caller_ && !std::ranges::all_of(last, is_elsewhere))
    std::erase_if(last, is_elsewhere);
  if (last.size() > 1) {
    throw refusal(label(topology_.task(last[0])), " and ", label(topology_.task(last[1])),
                  " write it in no fixed order");
  }
  if (name.starts_with(kAnonymous) && topology_.task(last[0]).type() == pb::Task::COND) {
    throw refusal("only variables with a name leave a loop");
  }
  return {rank_of(last[0]), *index};
}

std::vector<pb::RankProgram> LinkedGraph::programs(const std::set<Place>& fetches) const {
  std::map<int64_t, pb::Body> bodies = joined_.bodies();
  auto is_addressed_by_offset = [&](int index) {
    return std::ranges::any_of(
        bodies_, [&](const ir::Graph& body) { return body.is_addressed_by_offset(index); });
  };
  for (const auto& [ends, indices] : router_.channels()) {
    pb::Channel channel;
    channel.mutable_variables()->Assign(indices.begin(), indices.end());
    channel.set_whole_storages(std::ranges::any_of(indices, is_addressed_by_offset));
    add_channel(bodies[topology_.task(ends.first).id()], bodies[topology_.task(ends.second).id()],
                std::move(channel));
  }

  std::vector<pb::RankProgram> parts(layouts_.size());
  std::set<std::pair<int, int>> buffers;
  for (const int task : topology_.order()) {
    const auto body = bodies.find(topology_.task(task).id());
    if (body == bodies.end()) continue;
    *parts[rank_of(task)].add_bodies() = std::move(body->second);
    for (const int buffer : bodies_[task].written_buffers()) {
      for (const int rank :
           is_private(buffer) ? std::set{rank_of(task)} : state_users_.at(buffer).ranks) {
        buffers.emplace(rank, buffer);
      }
    }
  }
  for (const auto& [rank, buffer] : buffers) parts[rank].add_written_state(buffer);
  for (const auto& [place, reader] : router_.inputs()) {
    if (!is_persistent(variable(place.second))) parts[place.first].add_feeds(place.second);
  }
  for (const Place& fetch : fetches) parts[fetch.rank].add_fetches(fetch.variable);
  for (pb::RankProgram& part : parts) {
    *part.mutable_variables() = joined_.variables();
    *part.mutable_extensions() = joined_.extensions();
    plan_liveness(part, topology_);
  }
  return parts;
}

pb::CostEstimate LinkedGraph::estimate() const {
  return estimate_cost(graph_, static_cast<int>(layouts_.size()), programs({}));
}

}  // namespace tugline
