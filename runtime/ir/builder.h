#pragma once

#include <initializer_list>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/ir/ops.h"

namespace tugline::ir {

/// One value for each argument of the operator's schema, defaults included.
using Arguments = std::initializer_list<pb::Value>;

/// Adds variables to a program, and appends ops to one of its op lists. It points into the
/// program, which must outlive it.
class Builder {
 public:
  /// It can add ops only after `into`.
  explicit Builder(Variables& variables) : variables_(&variables) {}
  explicit Builder(pb::Program& program)
      : variables_(program.mutable_variables()), ops_(program.mutable_ops()) {}

  /// Later ops go to the end of `ops`, with the role, position, module and source of `origin`.
  Builder& into(Ops& ops, const pb::Op& origin = {});
  Builder& into(Ops& ops, pb::Role role);

  const pb::Variable& operator[](Var variable) const { return (*variables_)[variable.index]; }
  pb::Variable& variable(Var variable) { return (*variables_)[variable.index]; }

  /// Adds a copy of `description` that has a storage of its own.
  Var add(pb::Variable description);
  /// Adds a temporary without strides.
  Var temporary(const std::string& dtype, const std::vector<int64_t>& sizes);
  /// The same, with the dtype, sizes and device of `original`.
  Var temporary_like(const pb::Variable& original);
  /// Adds a temporary on the storage of `base`.
  Var view_of(Var base, const std::vector<int64_t>& sizes);
  /// Returns the variable of that name. If there is none, it adds one with the dtype and sizes of
  /// `like`, which is also as lazy and as sparse.
  Var named(const std::string& name, pb::Variable::Kind kind, const pb::Variable& like);
  /// Gives the variable row-major strides.
  Var make_contiguous(Var variable);

  /// Appends an op. A result of -1 is None.
  pb::Op& call(const std::string& type, Arguments arguments,
               std::initializer_list<Var> results = {}, std::initializer_list<Var> writes = {});
  /// Appends an op that changes its first argument in place.
  pb::Op& call_in_place(const std::string& type, Arguments arguments);
  /// Appends an op with one result, and returns that result.
  Var compute(const std::string& type, Arguments arguments, Var result);

  /// Gives an existing op another operator and arguments. It keeps its results and writes.
  static void replace(pb::Op& op, const std::string& type, Arguments arguments);
  /// The same, but the op then changes its first argument in place and has no results.
  static void replace_in_place(pb::Op& op, const std::string& type, Arguments arguments);

 private:
  Variables* variables_;
  Ops* ops_ = nullptr;
  pb::Op origin_;
  /// The names of the first `indexed_` variables. Only `named` fills it.
  std::unordered_map<std::string, int> indices_;
  int indexed_ = 0;
};

}  // namespace tugline::ir
