#pragma once

#include <functional>
#include <limits>
#include <map>
#include <ranges>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "messages/task.pb.h"
#include "runtime/ir/builder.h"
#include "runtime/ir/symbolic_size.h"

namespace tugline::ir {

/// A program's ops in order, with their def-use analysis. It points into the program, which must
/// outlive it. The analysis takes linear time, and describes the program as it was at construction.
///
/// An op is named by its index, and -1 means none. An op with blocks stands for all ops inside it.
class Graph {
 public:
  explicit Graph(const pb::Program& program);
  /// The ops of all bodies, one body after another.
  explicit Graph(const pb::RankProgram& program);
  Graph(const pb::Body& body, const Variables& variables);

  int size() const { return static_cast<int>(ops_.size()); }
  const pb::Op& op(int index) const { return *ops_[index]; }
  auto ops() const {
    return ops_ | std::views::transform([](const pb::Op* each) -> const pb::Op& { return *each; });
  }
  const Variables& variables() const { return *variables_; }
  const pb::Variable& operator[](Var variable) const { return (*variables_)[variable.index]; }

  /// The variable's sizes. They are static, as in the example, until shape inference sets them.
  SymShape shape(Var variable) const;
  void set_shapes(std::vector<SymShape> shapes) { shapes_ = std::move(shapes); }

  /// Whether any variable was captured on a CUDA GPU.
  bool is_for_cuda() const;

  /// The last op that has the variable among its results, and the first such op.
  int producer(Var variable) const { return def_use(variable).producer; }
  int first_producer(Var variable) const { return def_use(variable).first_producer; }
  /// The producer if it is a call of `type`, or null.
  const pb::Op* produced_by(Var variable, std::string_view type) const;
  /// The same, if the variable also has exactly one use.
  const pb::Op* solely_produced_by(Var variable, std::string_view type) const;
  /// How many arguments and fetches name the variable.
  int use_count(Var variable) const { return def_use(variable).uses; }
  /// The last op that reads the variable, or `size()` if it is fetched.
  int last_use(Var variable) const { return def_use(variable).last_use; }
  /// The lowest and highest position of the ops that read or produce a variable.
  struct Positions {
    int first = std::numeric_limits<int>::max();
    int last = -1;
  };
  Positions positions(Var variable) const { return def_use(variable).positions; }

  // These are about the variable's storage, and so cover all of its views.

  /// The last op that changes the storage in place, and the last that touches it in any way.
  int last_write(Var variable) const { return storage(variable).last_write; }
  int last_access(Var variable) const { return storage(variable).last_access; }
  bool is_read(Var variable) const { return storage(variable).is_read; }
  bool is_written(Var variable) const { return last_write(variable) >= 0; }
  bool is_fetched(Var variable) const { return storage(variable).is_fetched; }
  /// Whether an op may change the shape of a variable on the storage in place.
  bool is_reshaped(Var variable) const { return storage(variable).is_reshaped; }
  bool is_addressed_by_offset(Var variable) const { return storage(variable).is_addressed; }
  /// Whether no op from `index` on writes the storage.
  bool is_unchanged_from(int index, Var variable) const { return last_write(variable) < index; }
  /// Whether no op after the variable's producer writes the storage.
  bool is_unchanged(Var variable) const { return last_write(variable) <= producer(variable); }
  /// Whether no op writes the storage, assigns to it or passes it to or from a block.
  bool is_immutable(Var variable) const {
    return !is_written(variable) && !storage(variable).may_be_aliased;
  }

  /// Whether the variable is a dense float32 tensor.
  bool is_float(Var variable) const;

  /// Whether the op's results depend only on its arguments, and could be shared with an equal op.
  bool is_pure(const pb::Op& op) const;
  /// A key that is equal for ops with the same role, operator and operands. Weights and constants
  /// count by name and value, so ops that read only those can be compared across programs.
  std::string fingerprint(const pb::Op& op) const;
  /// Whether the op is `gradient += x`, for a dense gradient.
  bool accumulates_gradient(const pb::Op& op) const;

  /// The variables that are read before they are written, by first use and without constants.
  std::vector<int> live_ins() const;
  /// The variables that the ops produce or change, in the order of first write.
  std::vector<int> definitions() const;
  /// The state that ops other than an optimiser's change.
  std::set<int> written_buffers() const;

  using OpFilter = std::function<bool(const pb::Op&)>;
  struct SliceQuery {
    std::vector<int> outputs = {};
    /// These ops are kept in any case.
    OpFilter is_root = nullptr;
    /// Other ops are added only if they pass this.
    OpFilter may_add = nullptr;
    /// The values of these variables are known, so their producers are not needed.
    std::set<int> given = {};
    /// Whether to add every op that makes a view of a needed storage.
    bool includes_views = false;
  };
  /// Marks the roots, and the ops that those or the outputs depend on. That includes in-place
  /// writes through any view.
  std::vector<bool> backward_slice(const SliceQuery& query) const;

 private:
  struct DefUse {
    int producer = -1;
    int first_producer = -1;
    int uses = 0;
    int last_use = -1;
    Positions positions;
  };
  struct Storage {
    int last_write = -1;
    int last_access = -1;
    bool is_read = false;
    bool is_fetched = false;
    bool is_reshaped = false;
    bool is_addressed = false;
    bool may_be_aliased = false;
  };

  explicit Graph(const Variables& variables);
  void add_ops(const Ops& ops);
  void add_writes(const pb::Op& op, bool may_reshape);
  void add_fetch(int variable);
  /// These have defaults for a literal, and for a variable that was added after the analysis.
  DefUse def_use(Var variable) const;
  Storage storage(Var variable) const;

  const Variables* variables_;
  std::vector<const pb::Op*> ops_;
  std::vector<DefUse> def_uses_;
  std::vector<Storage> storages_;
  std::vector<SymShape> shapes_;
};

/// A graph that a pass can edit. Changes to an op or a variable take effect at once, but do not
/// update the analysis. Erasures and insertions wait for `commit`, so op indices stay valid.
class MutableGraph : public Graph {
 public:
  explicit MutableGraph(pb::Program& program);
  explicit MutableGraph(pb::RankProgram& program);

  pb::Op& op(int index) { return edit(Graph::op(index)); }
  auto ops() { return Graph::ops() | std::views::transform(&MutableGraph::edit); }
  pb::Variable& variable(Var variable) { return (*mutable_variables_)[variable.index]; }
  google::protobuf::RepeatedField<int32_t>& fetches() { return *fetches_; }
  pb::Op* produced_by(Var variable, std::string_view type) {
    return const_cast<pb::Op*>(Graph::produced_by(variable, type));
  }
  pb::Op* solely_produced_by(Var variable, std::string_view type) {
    return const_cast<pb::Op*>(Graph::solely_produced_by(variable, type));
  }
  using Graph::op;
  using Graph::ops;
  using Graph::produced_by;
  using Graph::solely_produced_by;

  /// A builder that only adds variables.
  Builder builder() { return Builder(*mutable_variables_); }
  /// A builder whose ops go before the op at `index`, and take its role, position and source.
  Builder insert_before(int index);
  void erase(int index) { is_erased_[index] = true; }
  bool is_erased(int index) const { return is_erased_[index]; }

  /// Calls `visit(index, op)` for each op in order. When that calls `replace_uses`, all later ops
  /// read `to` in place of `from`, and are visited so.
  void forward_values(const std::function<void(int, pb::Op&)>& visit);
  void replace_uses(Var from, Var to) { replacements_[from.index] = to.index; }
  /// What replaced the variable in the last `forward_values`, which leaves the fetches alone.
  int replacement(int variable) const { return replacements_[variable]; }

  /// Applies the erasures and insertions. The graph must not be used afterwards.
  void commit();

 private:
  static pb::Op& edit(const pb::Op& op) { return const_cast<pb::Op&>(op); }

  Variables* mutable_variables_;
  google::protobuf::RepeatedField<int32_t>* fetches_;
  std::vector<Ops*> bodies_;
  std::vector<bool> is_erased_;
  std::map<int, Ops> insertions_;
  std::vector<int> replacements_;
};

}  // namespace tugline::ir
