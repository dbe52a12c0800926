#include "runtime/train/replicas.h"

#include <algorithm>
#include <set>

#include "runtime/base/error.h"
#include "runtime/exec/optimizer_ops.h"
#include "runtime/ir/graph.h"
#include "runtime/ir/traits.h"
#include "runtime/schedule/replica_graph.h"

namespace tugline {
namespace {

pb::Value text_literal(const std::string& text) {
  pb::Value value;
  value.set_text(text);
  return value;
}

class ReplicaRewriter {
 public:
  ReplicaRewriter(pb::RankProgram& program, const StatePlacement& placement, bool is_exact,
                  ReplicaUses& uses)
      : program_(program),
        placement_(placement),
        is_exact_(is_exact),
        uses_(uses),
        graph_(program),
        builder_(graph_.builder()) {
    for (int body = 0; body < program.bodies_size(); ++body)
      body_of_.resize(body_of_.size() + program.bodies(body).ops_size(), body);
    for (int op = 0; op < graph_.size(); ++op) {
      for (const int variable : variables_of(graph_.op(op))) {
        if (!is_persistent(graph_[graph_[variable].storage()])) continue;
        std::vector<int>& users = users_[graph_[variable].storage()];
        if (users.empty() || users.back() != op) users.push_back(op);
      }
    }
    for (int body = 0; body < program.bodies_size(); ++body) {
      for (const pb::Channel& channel : program.bodies(body).sends()) {
        for (const int sent : channel.variables()) sent_.emplace(body, graph_[sent].storage());
      }
    }
  }

  void run(const std::function<bool(const std::string&)>& is_own) && {
    const int count = program_.variables_size();
    for (const auto& [index, users] : users_) {
      const pb::Variable& variable = graph_[index];
      if (variable.kind() == pb::Variable::GRADIENT && !is_presence(variable) &&
          element_count(variable) > 0) {
        scatter_after_uses(index, users);
      }
    }
    std::map<int, pb::Variable> divided;
    for (int i = 0; i < count; ++i) {
      if (graph_[i].kind() != pb::Variable::STATE || !placement_.divides_weights(graph_[i].name()))
        continue;
      graph_.variable(i).set_name(gathered_name((divided[i] = graph_[i]).name()));
    }
    for (const auto& [whole, parameter] : divided) {
      if (is_own(parameter.name())) gather_around_uses(whole, parameter);
    }
    assemble();
    if (is_exact_) relay_buffers();
  }

 private:
  /// New ops, and the uses that they make.
  struct Insertion {
    Ops ops;
    std::vector<ReplicaUse> uses;
  };

  void gather_around_uses(int whole, const pb::Variable& parameter) {
    const std::vector<int>& users = users_[whole];
    // Such an op may return a view of the weight, and the program would not show that.
    const bool may_be_aliased =
        !graph_.is_immutable(whole) || graph_.is_fetched(whole) ||
        std::ranges::any_of(users, [&](int op) { return has_trait(graph_.op(op), ir::kPython); });
    for (int body = 0; body < program_.bodies_size(); ++body) {
      const auto own =
          std::ranges::equal_range(users, body, {}, [&](int op) { return body_of_[op]; });
      const bool is_sent = sent_.contains({body, whole});
      if (own.empty() && !is_sent) continue;
      Insertion& first = own.empty() ? at_end_[body] : before_[own.front()];
      own.empty() ? builder_.into(first.ops, pb::FORWARD)
                  : builder_.into(first.ops, graph_.op(own.front()));
      first.uses.push_back(add_gather_op(builder_, whole, parameter, placement_));
      if (is_sent || may_be_aliased) continue;
      builder_.into(after_[own.back()].ops, graph_.op(own.back()))
          .call_in_place(ir::kReleaseWeightOp, {variable_value(whole)});
    }
  }

  /// Whether the op adds a tensor that stays as it is, so that the collective can read it later.
  bool adds_a_term(int index, int gradient) const {
    const pb::Op& op = graph_.op(index);
    return op.type() == "aten::add_.Tensor" && ir::Var(op.arguments(0)).index == gradient &&
           op.arguments(1).has_variable() && is_literal(op.arguments(2), 1) &&
           graph_[op.arguments(1)].sparse() == graph_[gradient].sparse() &&
           graph_.is_unchanged_from(index, op.arguments(1));
  }

  void scatter_after_uses(int gradient, const std::vector<int>& users) {
    pb::Variable whole = graph_[gradient];
    const pb::Variable& parameter = graph_[whole.parameter()];
    const std::string& name = parameter.name();
    *whole.mutable_strides() = parameter.strides();
    const ReplicaUse use{whole.sparse() ? pb::Bucket::SUM_ROWS : pb::Bucket::REDUCE_SCATTER, name,
                         whole};
    const ir::Var sum = builder_.add(
        whole.sparse() ? whole : shard_variable(whole, rows_in_replica(parameter, placement_, 0)));
    graph_.variable(gradient).set_kind(pb::Variable::TEMPORARY);
    graph_.variable(gradient).clear_name();
    const pb::Value text = text_literal(whole.name());

    const bool only_adds =
        std::ranges::all_of(users, [&](int op) { return adds_a_term(op, gradient); });
    if (only_adds && (users.size() == 1 || is_exact_ || whole.sparse())) {
      uses_.is_sequential |= users.size() > 1;
      for (const int op : users) {
        ir::Builder::replace_in_place(graph_.op(op), ir::kReduceScatterOp,
                                      {sum, graph_.op(op).arguments(1), text});
        after_[op].uses.push_back(use);
      }
      return;
    }
    if (whole.sparse()) {
      throw Error(pb::Failure::CONFIG, "the backward pass reads the sparse gradient of '", name,
                  "', which replicas cannot do; make it with sparse=False");
    }
    if (users.size() > 1 || !writes_whole_product(graph_.op(users[0]), gradient))
      start_from_zero(gradient, whole, users[0]);
    Insertion& last = after_[users.back()];
    builder_.into(last.ops, graph_.op(users.back()))
        .call_in_place(ir::kReduceScatterOp, {sum, variable_value(gradient), text});
    last.uses.push_back(use);
    program_.mutable_bodies(body_of_[users.back()])->add_frees(gradient);
  }

  /// Turns `gradient += a @ b` into `gradient = a @ b`, which spares two passes over the memory.
  bool writes_whole_product(pb::Op& op, int gradient) {
    if (op.type() != ir::kAddMatmulOp || ir::Var(op.arguments(0)).index != gradient ||
        graph_[op.arguments(ir::MatmulArgument::kLeft)].dtype() != graph_[gradient].dtype()) {
      return false;
    }
    op.set_type(ir::kMatmulOp);
    op.mutable_arguments(ir::MatmulArgument::kAddend)->Clear();
    op.clear_writes();
    *op.add_results() = variable_value(gradient);
    graph_.variable(gradient).clear_strides();
    return true;
  }

  void start_from_zero(int gradient, const pb::Variable& whole, int first_user) {
    *graph_.variable(gradient).mutable_strides() = whole.strides();
    if (whole.strides().empty()) builder_.make_contiguous(gradient);
    const auto& strides = graph_[gradient].strides();
    pb::Value dtype;
    dtype.set_dtype(whole.dtype());
    builder_.into(before_[first_user].ops, graph_.op(first_user))
        .call("aten::empty_strided",
              {integers_value({whole.sizes().begin(), whole.sizes().end()}),
               integers_value({strides.begin(), strides.end()}),
               dtype,
               {},
               {},
               {}},
              {gradient});
    builder_.call_in_place("aten::fill_.Scalar", {variable_value(gradient), real_value(-0.0)});
  }

  void assemble() {
    for (int index = 0, body = 0; body < program_.bodies_size(); ++body) {
      pb::Body& rewritten = *program_.mutable_bodies(body);
      Ops ops;
      auto insert = [&](std::map<int, Insertion>& insertions, int key) {
        const auto found = insertions.find(key);
        if (found == insertions.end()) return;
        ops.MergeFrom(found->second.ops);
        for (ReplicaUse& use : found->second.uses)
          uses_.of_tasks[rewritten.task()].push_back(std::move(use));
      };
      for (pb::Op& op : *rewritten.mutable_ops()) {
        insert(before_, index);
        *ops.Add() = std::move(op);
        insert(after_, index++);
      }
      insert(at_end_, body);
      rewritten.mutable_ops()->Swap(&ops);
    }
  }

  /// Buffers go from replica to replica, in the order of the micro-batches.
  void relay_buffers() {
    for (const int buffer : program_.written_state()) {
      const pb::Variable& variable = program_.variables(buffer);
      if (variable.name() == kTotalCount) continue;
      const std::vector<int>& users = users_[buffer];
      const int body = users.empty() ? -1 : body_of_[users[0]];
      auto is_sent = [&](const auto& entry) { return entry.second == buffer; };
      if (body < 0 || body != body_of_[users.back()] || std::ranges::any_of(sent_, is_sent)) {
        uses_.is_sequential = true;
      } else {
        uses_.of_tasks[program_.bodies(body).task()].push_back(
            {pb::Bucket::COPY, variable.name(), variable});
      }
    }
  }

  pb::RankProgram& program_;
  const StatePlacement& placement_;
  bool is_exact_;
  ReplicaUses& uses_;
  /// It is never committed, and is not used once `assemble` has begun.
  ir::MutableGraph graph_;
  ir::Builder builder_;
  /// Indexed by op.
  std::vector<int> body_of_;
  /// By persistent storage, the ops that touch it.
  std::map<int, std::vector<int>> users_;
  /// Each entry is a body, and a storage that it sends.
  std::set<std::pair<int, int>> sent_;
  /// The first two are by op, and the last is by body.
  std::map<int, Insertion> before_;
  std::map<int, Insertion> after_;
  std::map<int, Insertion> at_end_;
};

}  // namespace

std::string gathered_name(const std::string& parameter) { return cat(parameter, "@WHOLE"); }

pb::Variable shard_variable(pb::Variable whole, ir::Range rows) {
  whole.clear_strides();
  if (whole.sizes().empty() && rows.first == rows.second) whole.add_sizes(0);
  if (!whole.sizes().empty()) whole.set_sizes(0, rows.second - rows.first);
  return whole;
}

ir::Range rows_in_replica(const pb::Variable& parameter, const StatePlacement& placement,
                          int replica) {
  const int64_t rows = parameter.sizes().empty() ? 1 : parameter.sizes(0);
  const RowSharding* sharding = placement.rows_of(parameter.name());
  if (sharding == nullptr) return {0, rows};
  return sharding->rows_of(replica, placement.mesh().replicas, rows);
}

ReplicaUse add_gather_op(ir::Builder& builder, ir::Var whole, const pb::Variable& parameter,
                         const StatePlacement& placement) {
  const ir::Var shard =
      builder.named(parameter.name(), pb::Variable::STATE,
                    shard_variable(parameter, rows_in_replica(parameter, placement, 0)));
  builder.call_in_place(ir::kGatherWeightOp, {whole, shard, text_literal(parameter.name())});
  return {pb::Bucket::GATHER, parameter.name(), parameter};
}

void shard_over_replicas(pb::RankProgram& program, const StatePlacement& placement, bool is_exact,
                         const std::function<bool(const std::string&)>& is_own, ReplicaUses& uses) {
  ReplicaRewriter(program, placement, is_exact, uses).run(is_own);
}

pb::RankProgram in_copy(pb::RankProgram program, const DeviceMesh& mesh,
                        DeviceMesh::Coordinate at) {
  for (pb::Body& body : *program.mutable_bodies()) {
    body.set_task(task_in_copy(body.task(), mesh, at));
    for (auto* channels : {body.mutable_sends(), body.mutable_receives()}) {
      for (pb::Channel& channel : *channels)
        channel.set_peer(task_in_copy(channel.peer(), mesh, at));
    }
  }
  if (!program.has_reduction()) return program;
  auto& of_tasks = *program.mutable_reduction()->mutable_of_tasks();
  google::protobuf::Map<int64_t, pb::Reduction::Buckets> renamed;
  for (auto& [task, buckets] : of_tasks) renamed[task_in_copy(task, mesh, at)] = std::move(buckets);
  of_tasks.swap(renamed);
  return program;
}

}  // namespace tugline
