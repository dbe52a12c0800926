#pragma once

#include <set>
#include <string>
#include <vector>

#include "messages/task.pb.h"
#include "runtime/ir/ops.h"
#include "runtime/tensor/frame.h"

namespace tugline {

/// A program of one body as a pass finds it. It points into the program and the state.
///
/// A pass removes an op by clearing it, so that pointers to the others stay good. What this says of
/// variables is as of its construction.
class Draft {
 public:
  Draft(pb::RankProgram& program, const State& state);

  Ops& ops() const { return *program_.mutable_bodies(0)->mutable_ops(); }
  pb::Variable& variable(int index) const { return *program_.mutable_variables(index); }

  /// Whether it has one value from its making on: nothing changes its memory or assigns to it.
  bool is_steady(int index) const;

  /// Whether its results depend only on its arguments, and nothing could tell them from equal ones.
  bool is_pure(const pb::Op& op) const;

  /// The entry of the state that `value` names, or null.
  const at::Tensor* weight(const pb::Value& value) const;

  /// The op that makes `value`, if only one argument of one op reads that; or null.
  pb::Op* sole_source(const pb::Value& value) const;

  bool is_unread(const pb::Value& result) const {
    return !result.has_variable() || uses_[result.variable()] == 0;
  }

  /// Equal for ops of any programs that do the same to the same weights and constants.
  std::string fingerprint(const pb::Op& op) const;

  /// A new variable for that entry of the state.
  pb::Value add_weight(const std::string& name) const;

  /// Has a variable stand for that entry from now on.
  void make_weight(int index, const std::string& name) const;

 private:
  pb::RankProgram& program_;
  const State& state_;
  std::vector<int> uses_;
  std::vector<pb::Op*> sources_;
  std::set<int> unsteady_storages_;
  std::set<int> fetched_storages_;
};

/// An op of some program.
struct Occurrence {
  const Draft* draft;
  pb::Op* op;
};

/// All of a rank's programs, and the state that they share.
class Drafts {
 public:
  Drafts(std::vector<pb::RankProgram>& programs, State& state);

  auto begin() const { return drafts_.begin(); }
  auto end() const { return drafts_.end(); }
  State& state() const { return state_; }

  /// Adds an entry to the state, and returns its name.
  std::string store(at::Tensor weight);

  /// The names of the state that ops and fetches read, once for each time.
  std::multiset<std::string> names_read() const;

  /// Erases the entries that nothing reads.
  void release_unread();

  /// Drops the cleared and unneeded ops and what only they read, and looks at the programs anew.
  void settle();

 private:
  std::vector<pb::RankProgram>& programs_;
  State& state_;
  std::vector<Draft> drafts_;
  int stored_ = 0;
};

}  // namespace tugline
