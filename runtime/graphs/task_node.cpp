#include "runtime/graphs/task_node.h"

#include <algorithm>
#include <atomic>

#include "runtime/base/error.h"
#include "runtime/schedule/validation.h"

namespace tugline {
namespace {

std::atomic<int64_t> next_task_id = 0;

bool add_neighbour(google::protobuf::RepeatedPtrField<pb::Neighbour>& neighbours, int64_t id,
                   int buffer_size, pb::Edge::Depend depend) {
  if (std::ranges::count(neighbours, id, &pb::Neighbour::id) > 0) return false;
  pb::Neighbour& added = *neighbours.Add();
  added.set_id(id);
  added.set_credits(buffer_size);
  added.set_depend(depend);
  return true;
}

}  // namespace

TaskNode::TaskNode(int role, int rank, int64_t task_id, int max_run_times, int max_slot_nums)
    : role_(role), max_slot_nums_(max_slot_nums) {
  spec_.mutable_task()->set_id(task_id);
  spec_.mutable_task()->set_rank(rank);
  spec_.mutable_task()->set_max_run_times(at_least(0, "max_run_times", max_run_times));
}

TaskNode::TaskNode(std::optional<Program> program, int rank, int max_run_times, int max_slot_nums,
                   std::optional<int64_t> task_id)
    : TaskNode(pb::FORWARD, rank, task_id ? *task_id : next_task_id++, max_run_times,
               max_slot_nums) {
  if (program) programs_.push_back(std::move(*program));
}

TaskNode::TaskNode(int role, const std::vector<ProgramOp>& ops, int rank, int64_t task_id,
                   int max_run_times, int max_slot_nums)
    : TaskNode(role, rank, task_id, max_run_times, max_slot_nums) {
  for (auto op = ops.begin(); op != ops.end();) {
    const Program& program = op->program;
    std::vector<int> indices;
    for (; op != ops.end() && &op->program.description() == &program.description(); ++op) {
      indices.push_back(op->index);
    }
    programs_.push_back(program.select(indices));
  }
  has_fixed_ops_ = !ops.empty();
}

int TaskNode::at_least(int lowest, const char* what, int value) const {
  if (value >= lowest) return value;
  throw Error(pb::Failure::CONFIG, what, " of ", label(spec_.task()), " must be at least ", lowest,
              ", not ", value);
}

bool TaskNode::add_upstream_task(int64_t id, int buffer_size, pb::Edge::Depend depend) {
  return add_neighbour(*spec_.mutable_upstream(), id, buffer_size, depend);
}

bool TaskNode::add_downstream_task(int64_t id, int buffer_size, pb::Edge::Depend depend) {
  return add_neighbour(*spec_.mutable_downstream(), id, buffer_size, depend);
}

void TaskNode::set_type(const std::string& name) {
  spec_.mutable_task()->set_type(parse_task_type(name));
  has_type_ = true;
}

void TaskNode::set_program(Program program) {
  if (has_fixed_ops_) {
    throw Error(pb::Failure::CONFIG, "the ops of ", label(spec_.task()),
                " are already fixed; call set_program before init");
  }
  programs_ = {std::move(program)};
}

void TaskNode::init(bool /*use_feed_fetch_ops*/) { has_fixed_ops_ = true; }

void TaskNode::set_run_per_steps(int steps) {
  spec_.mutable_task()->set_run_per_steps(at_least(1, "run_per_steps", steps));
}

void TaskNode::set_run_at_offset(int offset) {
  spec_.mutable_task()->set_run_at_offset(at_least(0, "run_at_offset", offset));
}

void TaskNode::set_reply_up_per_steps(int steps) {
  spec_.mutable_task()->set_reply_up_per_steps(at_least(1, "reply_up_per_steps", steps));
}

void TaskNode::set_send_down_per_steps(int steps) {
  spec_.mutable_task()->set_send_down_per_steps(at_least(1, "send_down_per_steps", steps));
}

void TaskNode::set_sent_variables(const std::vector<std::string>& names) {
  spec_.mutable_sends()->Assign(names.begin(), names.end());
}

void TaskNode::set_priority(int priority, int group_size) {
  spec_.mutable_task()->set_group_size(at_least(1, "group_size", group_size));
  spec_.mutable_task()->set_priority(priority);
}

pb::TaskSpec TaskNode::spec() const {
  if (!has_type_) {
    throw Error(pb::Failure::CONFIG, label(spec_.task()),
                " has no type; call set_type with Compute, Amplifier, Start, Cond, Source or Sink");
  }
  pb::TaskSpec spec = spec_;
  for (const Program& program : programs_) *spec.add_programs() = program.description();
  return spec;
}

}  // namespace tugline
