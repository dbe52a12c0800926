#include "runtime/compiler/sharding/rewrite.h"

#include <algorithm>

#include "runtime/base/text.h"
#include "runtime/compiler/sharding/rank_shard.h"

namespace tugline::sharding {
namespace {

class Rewriter {
 public:
  Rewriter(const Analysis& analysis, const Plan& plan, int degree, int rank)
      : analysis_(analysis),
        plan_(plan),
        degree_(degree),
        rank_(rank),
        result_{analysis.program, {}, {}} {}

  ShardedProgram run() {
    program_.clear_ops();
    for (int i = 0; i < graph_.size(); ++i) {
      current_ = &graph_.op(i);
      builder_.into(*program_.mutable_ops(), *current_);
      if (const auto planned = plan_.ops.find(i); planned != plan_.ops.end()) {
        shard_ = RankShard::of(plan_.units.at(planned->second.origin), degree_, rank_);
        rewrite_op(*analysis_.axes[i], planned->second);
      } else {
        *program_.add_ops() = *current_;
      }
    }
    return std::move(result_);
  }

 private:
  void rewrite_op(const Axes& axes, const ShardedOp& planned) {
    pb::Op op = *current_;
    for (const ShardedInput& sharded : planned.inputs) {
      const Operand& input = axes.inputs[sharded.input];
      place_of(input, op).set_variable(sharded.source
                                           ? shard_from_source(*sharded.source)
                                           : take_shard(input.variable, sharded.placement));
    }
    if (planned.collective == ShardedOp::Collective::kNone) {
      const Operand& first = axes.outputs[0];
      shard_.scale_arguments(builder_, op, axes, graph_.variables(),
                             plan_.placements[first.variable].dim);
      for (const Operand& output : axes.outputs) {
        if (op.writes().empty()) shrink(output.variable, plan_.placements[output.variable].dim);
      }
      append(std::move(op));
      return;
    }

    const int whole = axes.outputs[0].variable;
    const ir::Var own = add_like(whole);
    op.mutable_results(0)->set_variable(own);
    if (planned.collective == ShardedOp::Collective::kAllGather) {
      const int dim = axes.outputs[0].dim_of(kOutputFeatures);
      shrink(own, dim);
      std::vector<int64_t> sizes(degree_);
      for (int r = 0; r < degree_; ++r) {
        sizes[r] = RankShard::of(shard_.units, degree_, r).scale(graph_[whole].sizes(dim));
      }
      append(std::move(op));
      builder_.call(ir::kAllGatherOp, {own, integer_value(dim), integers_value(sizes)}, {whole});
      return;
    }
    if (axes.kind == Axes::Kind::kEmbedding) {
      look_up(std::move(op), axes, own);
    } else {
      if (rank_ > 0 && axes.inputs.size() > 2) drop_addend(op, axes.inputs[2]);
      append(std::move(op));
    }
    builder_.call(ir::kAllReduceOp, {own}, {whole});
  }

  /// Looks up this rank's rows, and gives zeros for the ids of other ranks' rows.
  void look_up(pb::Op op, const Axes& axes, ir::Var rows) {
    const ir::Var ids = axes.inputs[1].variable;
    const int64_t count = graph_[axes.inputs[0].variable].sizes(0);
    const auto [local_ids, is_foreign] = shard_.local_ids(builder_, ids, count);
    op.mutable_arguments(1)->set_variable(local_ids);
    op.mutable_arguments(2)->set_integer(-1);
    append(std::move(op));
    builder_.call("aten::masked_fill_.Scalar", {rows, is_foreign, integer_value(0)}, {-1}, {rows});
  }

  /// Only the first rank adds the bias.
  void drop_addend(pb::Op& op, const Operand& addend) const {
    auto& arguments = *op.mutable_arguments();
    if (ir::base_name(op.type()) == "convolution") {
      arguments[addend.argument].Clear();
    } else if (op.type() == "aten::addmm" && arguments[4].integer() == 1 &&
               analysis_.is_weight(addend.variable)) {
      op.set_type("aten::mm");
      arguments.DeleteSubrange(3, 2);
      arguments.DeleteSubrange(0, 1);
    } else {
      // Beta becomes 0 and the addend stays, or this rank alone might drop a collective as dead
      // code.
      arguments[3] = integer_value(0);
    }
  }

  int take_shard(ir::Var whole, const ir::Placement& placement) {
    const ir::Var own = add_like(whole);
    shrink(own, placement.dim);
    shard_.take(builder_, whole, placement, own);
    return own;
  }

  /// Repeats the source's ops on the shard of its root.
  int shard_from_source(const ShardSource& source) {
    int own = source.root;
    if (analysis_.is_weight(own)) {
      own = slice_weight(source);
    } else if (cache_shards_.insert(own).second) {
      shrink(own, source.placement.dim);
    }
    for (const ShardSource::Link& link : source.links) {
      const Axes& axes = *analysis_.axes[link.op];
      pb::Op op = graph_.op(link.op);
      const ir::Var made = add_like(link.result);
      shrink(made, link.placement.dim);
      const int input = axes.inputs[0].variable;
      if (graph_[link.result].storage() == graph_[input].storage()) {
        builder_.variable(made).set_storage(builder_.variable(own).storage());
      }
      shard_.scale_arguments(builder_, op, axes, graph_.variables(), link.placement.dim);
      place_of(axes.inputs[0], op).set_variable(own);
      const auto keep_only_ours = [&](pb::Value& value) {
        if (value.has_variable()) {
          value = value.variable() == link.result ? variable_value(made) : pb::Value();
        }
      };
      for (pb::Value& value : *op.mutable_results()) {
        keep_only_ours(value);
        if (!value.has_list()) continue;
        std::ranges::for_each(*value.mutable_list()->mutable_items(), keep_only_ours);
      }
      append(std::move(op));
      own = made;
    }
    return own;
  }

  int slice_weight(const ShardSource& source) {
    const ir::Placement& placement = source.placement;
    WeightSlice part{graph_[source.root].name(), {}};
    part.slice.set_dim(placement.dim);
    std::string name = cat(part.source, "[");
    for (int dim = 0; dim < placement.dim; ++dim) name += ":,";
    int64_t size = 0;
    for (const auto& [begin, end] :
         shard_.ranges(placement, placement.repeats.factor, source.offset)) {
      pb::Slice::Range& range = *part.slice.add_ranges();
      range.set_begin(begin);
      range.set_end(end);
      name += cat(size > 0 ? "+" : "", begin, ":", end);
      size += end - begin;
    }
    name += "]";
    if (const auto known = slices_.find(name); known != slices_.end()) return known->second;

    const int index = slices_[name] = add_like(source.root);
    result_.slices[name] = std::move(part);
    pb::Variable& slice = builder_.variable(index);
    slice.set_name(name);
    slice.set_kind(pb::Variable::STATE);
    slice.set_sizes(placement.dim, size);
    return builder_.make_contiguous(index);
  }

  /// Adds a temporary with the unsharded sizes of `original`.
  ir::Var add_like(int original) { return builder_.temporary_like(graph_[original]); }

  void shrink(int index, int dim) {
    pb::Variable& shrunk = builder_.variable(index);
    shrunk.set_sizes(dim, shard_.scale(shrunk.sizes(dim)));
    shrunk.clear_strides();
    shrunk.clear_offset();
  }

  void append(pb::Op op) {
    op.set_position(current_->position());
    op.set_module(current_->module());
    op.set_source(current_->source());
    *program_.add_ops() = std::move(op);
  }

  const Analysis& analysis_;
  const ir::Graph& graph_ = analysis_.graph;
  const Plan& plan_;
  const int degree_;
  const int rank_;
  ShardedProgram result_;
  pb::Program& program_ = result_.program;
  ir::Builder builder_{program_};
  /// The op that is being rewritten, and this rank's shard of it.
  const pb::Op* current_ = nullptr;
  RankShard shard_{};
  std::map<std::string, int> slices_;
  std::set<int> cache_shards_;
};

}  // namespace

ShardedProgram rewrite(const Analysis& analysis, const Plan& plan, int degree, int rank) {
  return Rewriter(analysis, plan, degree, rank).run();
}

}  // namespace tugline::sharding
