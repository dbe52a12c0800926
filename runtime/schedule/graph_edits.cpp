#include "runtime/schedule/graph_edits.h"

#include <algorithm>
#include <map>

#include "runtime/base/error.h"
#include "runtime/schedule/topology.h"
#include "runtime/schedule/validation.h"

namespace tugline {
namespace {

using Parts = std::map<std::string, const pb::Task*>;

Parts parts_of(const pb::TaskGraph& graph) {
  Parts parts;
  for (const pb::Task& task : graph.tasks()) {
    if (task.part().empty() || parts.emplace(task.part(), &task).second) continue;
    throw Error(pb::Failure::CONFIG, "two tasks run the program '", task.part(), "'");
  }
  return parts;
}

/// Returns the generated task, with the fields that the user may change taken from `edited`.
pb::Task edit_task(pb::Task own, const pb::Task& edited, int micro_batches) {
  auto intervals = [](const pb::Task& task) {
    return std::tuple(task.type(), std::max(task.run_per_steps(), 1), task.run_at_offset(),
                      std::max(task.reply_up_per_steps(), 1),
                      std::max(task.send_down_per_steps(), 1));
  };
  pb::Task full = own;
  if (own.run_per_steps() > 0) full.set_run_per_steps(micro_batches);
  if (own.send_down_per_steps() > 0) full.set_send_down_per_steps(micro_batches);
  if (intervals(edited) != intervals(full)) {
    const char* interval = own.commits() ? "send_down_per_steps" : "run_per_steps";
    throw Error(
        pb::Failure::CONFIG, label(edited), " runs '", own.part(), "', so its type must be ",
        task_type_name(own.type()),
        own.type() == pb::Task::AMPLIFIER
            ? cat(", with ", interval, " = micro_batches = ", micro_batches, " and no other")
            : ", with no",
        " interval");
  }
  if (edited.rank() != own.rank()) {
    throw Error(pb::Failure::CONFIG, label(edited), " must be on rank ", own.rank(),
                own.commits() ? "" : ", with the forward pass of its stage");
  }
  own.set_name(edited.name());
  own.set_priority(edited.priority());
  own.set_group_size(edited.group_size());
  return own;
}

}  // namespace

Layout layout_of_edited(const pb::TaskGraph& edited, int ranks) {
  validate(edited, ranks);
  const Parts parts = parts_of(edited);
  Layout layout;
  layout.ranks = ranks;
  for (int stage = 0; parts.contains(part_name(stage, Phase::kForward)); ++stage) {
    layout.rank_of.push_back(parts.at(part_name(stage, Phase::kForward))->rank());
    if (parts.contains(part_name(stage, Phase::kWeights))) layout.deferring.insert(stage);
  }
  if (layout.rank_of.empty()) throw Error(pb::Failure::CONFIG, "no task runs 'forward.0'");
  return layout;
}

pb::TaskGraph apply_edits(const pb::TaskGraph& generated, const pb::TaskGraph& edited,
                          const Dependencies& dependencies) {
  pb::TaskGraph graph;
  graph.set_micro_steps(generated.micro_steps());
  Parts unused = parts_of(generated);
  // Task bodies refer to their tasks by the generated ids.
  std::map<int64_t, int64_t> ids;
  std::map<int64_t, std::string> labels;
  int64_t free_id = std::ranges::max(generated.tasks(), {}, &pb::Task::id).id() + 1;
  for (const pb::Task& task : edited.tasks()) {
    pb::Task& made = *graph.add_tasks() = task;
    if (task.part().empty()) {
      made.set_id(free_id++);
    } else if (const auto own = unused.extract(task.part())) {
      made = edit_task(*own.mapped(), task, edited.micro_steps());
    } else {
      throw Error(pb::Failure::CONFIG, label(task), " runs '", task.part(),
                  "', which is no part of this step; the parts are prepare, forward, backward, "
                  "weights and update, each with a stage as in 'forward.0', and 'commit.0'; "
                  "clipping adds measure and 'clip.0', and a shared weight may add share");
    }
    if (made.name().empty()) made.set_name(cat("task ", task.id()));
    ids[task.id()] = made.id();
    labels[made.id()] = label(task);
  }
  if (!unused.empty())
    throw Error(pb::Failure::CONFIG, "no task runs '", unused.begin()->first, "'");

  std::map<std::pair<int64_t, int64_t>, int> credits;
  for (pb::Edge edge : edited.edges()) {
    edge.set_source(ids.at(edge.source()));
    edge.set_target(ids.at(edge.target()));
    if (edge.depend() != pb::Edge::NORMAL) {
      throw Error(pb::Failure::CONFIG, "a pipeline's graph cannot have loops");
    }
    credits[{edge.source(), edge.target()}] = edge.credits();
    *graph.add_edges() = std::move(edge);
  }
  for (const pb::Edge& edge : generated.edges()) {
    if (credits.contains({edge.source(), edge.target()})) continue;
    throw Error(pb::Failure::CONFIG, "the step needs an edge from ", labels[edge.source()], " to ",
                labels[edge.target()]);
  }
  for (const int stage : dependencies.serial_stages) {
    const std::pair ends(task_id(stage, Phase::kForward), task_id(stage, Phase::kBackward));
    if (credits[ends] == 1) continue;
    throw Error(pb::Failure::CONFIG, "the buffer from ", labels[ends.first], " to ",
                labels[ends.second], " must be 1, because the model writes a buffer of that stage ",
                "that another pass also uses");
  }
  return graph;
}

}  // namespace tugline
