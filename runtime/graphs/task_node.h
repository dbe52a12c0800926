#pragma once

#include <optional>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
#include "runtime/program/program.h"

namespace tugline {

/// One op of a program.
struct ProgramOp {
  Program program;
  int index;
};

/// A task as its user declares it, with PaddlePaddle's methods. `FleetExecutor::init` copies it.
/// A value out of range throws a CONFIG error.
class TaskNode {
 public:
  /// Runs all of `program`, which may be none. Its id comes from a counter of the process.
  TaskNode(std::optional<Program> program, int rank, int max_run_times, int max_slot_nums,
           std::optional<int64_t> task_id = std::nullopt);
  /// Runs `ops`, which may be of several programs, or none.
  TaskNode(int role, const std::vector<ProgramOp>& ops, int rank, int64_t task_id,
           int max_run_times, int max_slot_nums);

  int64_t task_id() const { return spec_.task().id(); }
  int rank() const { return spec_.task().rank(); }
  int role() const { return role_; }
  int max_run_times() const { return spec_.task().max_run_times(); }
  /// It exists for PaddlePaddle's interface, and has no effect.
  int max_slot_nums() const { return max_slot_nums_; }

  /// Both ends declare an edge. A repeated id returns false and changes nothing.
  bool add_upstream_task(int64_t id, int buffer_size = 1,
                         pb::Edge::Depend depend = pb::Edge::NORMAL);
  bool add_downstream_task(int64_t id, int buffer_size = 1,
                           pb::Edge::Depend depend = pb::Edge::NORMAL);

  void set_type(const std::string& name);
  void set_program(Program program);
  /// Fixes the ops, as `FleetExecutor::init` otherwise does. Programs have no feed or fetch ops.
  void init(bool use_feed_fetch_ops = true);

  void set_run_per_steps(int steps);
  void set_run_at_offset(int offset);
  void set_reply_up_per_steps(int steps);
  void set_send_down_per_steps(int steps);
  void set_cond_var_name(const std::string& name) { spec_.set_condition(name); }
  /// These variables go to every downstream task, whether or not it reads them.
  void set_sent_variables(const std::vector<std::string>& names);

  /// The name appears in error messages and traces.
  void set_name(const std::string& name) { spec_.mutable_task()->set_name(name); }
  /// See `pb::Task::priority`.
  void set_priority(int priority, int group_size = 1);

  const std::vector<Program>& programs() const { return programs_; }
  /// Throws if the task has no type.
  pb::TaskSpec spec() const;

 private:
  TaskNode(int role, int rank, int64_t task_id, int max_run_times, int max_slot_nums);
  int at_least(int lowest, const char* what, int value) const;

  pb::TaskSpec spec_;
  std::vector<Program> programs_;
  int role_;
  int max_slot_nums_;
  bool has_type_ = false;
  bool has_fixed_ops_ = false;
};

}  // namespace tugline
