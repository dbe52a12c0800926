#include "runtime/compiler/sharding/rewrite_step.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <numeric>
#include <tuple>

#include "runtime/base/text.h"
#include "runtime/compiler/passes/layouts.h"
#include "runtime/exec/seeded_random.h"

namespace tugline::sharding {
namespace {

using ir::Placement;

/// The strides, or those of the example if a size is dynamic. They may be empty.
auto& strides_in(pb::Variable& variable) {
  return variable.strides().empty() ? *variable.mutable_example_strides()
                                    : *variable.mutable_strides();
}

/// Describes a temporary with the sizes of `original`, and its order of dimensions without gaps.
pb::Variable dense_like(const pb::Variable& original) {
  pb::Variable variable;
  variable.set_dtype(original.dtype());
  variable.set_device(original.device());
  *variable.mutable_sizes() = original.sizes();
  *variable.mutable_symbolic_sizes() = original.symbolic_sizes();
  *variable.mutable_strides() = original.strides();
  *variable.mutable_example_strides() = original.example_strides();
  auto& strides = strides_in(variable);
  if (strides.empty()) return variable;
  const std::vector<int64_t> sizes(variable.sizes().begin(), variable.sizes().end());
  const std::vector<int64_t> dense =
      at::infer_dense_strides(sizes, std::vector<int64_t>(strides.begin(), strides.end()));
  strides.Assign(dense.begin(), dense.end());
  return variable;
}

/// Returns the dimensions from the outermost in memory to the innermost.
std::vector<int64_t> order_of(pb::Variable variable) {
  std::vector<int64_t> order(variable.sizes_size());
  std::iota(order.begin(), order.end(), 0);
  if (const auto& strides = strides_in(variable); !strides.empty()) {
    std::ranges::stable_sort(order, std::greater(),
                             [&](int64_t dim) { return strides[static_cast<int>(dim)]; });
  }
  return order;
}

/// Describes a shard of the variable. The passes need its layout to choose kernels.
void shrink_to(const RankShard& shard, int dim, pb::Variable& variable) {
  if (auto& strides = strides_in(variable); !strides.empty() && strides[dim] > 0) {
    const int64_t step = strides[dim];
    for (int64_t& stride : strides) stride = stride > step ? shard.scale(stride) : stride;
    variable.set_offset(shard.scale(variable.offset() / step) * step + variable.offset() % step);
  }
  variable.set_sizes(dim, shard.scale(variable.sizes(dim)));
  if (variable.symbolic_sizes().empty()) return;
  variable.set_symbolic_sizes(dim, has_dynamic_size(variable, dim)
                                       ? cat("(", variable.symbolic_sizes(dim), ")*",
                                             shard.end - shard.begin, "//", shard.units)
                                       : cat(variable.sizes(dim)));
}

class StepRewriter {
 public:
  StepRewriter(const Analysis& analysis, const StepPlacements& placements, int rank)
      : analysis_(analysis), placements_(placements), rank_(rank), program_(analysis.program) {}

  pb::Program run() && {
    Ops ops;
    ops.Swap(program_.mutable_ops());
    for (int i = 0; i < std::ssize(held_); ++i) {
      if (held_[i].is_sharded()) shrink_to(shard_of(held_[i]), held_[i].dim, builder_.variable(i));
    }
    for (const pb::Op& op : ops)
      last_ordinal_ = std::max(last_ordinal_, op.random_ordinal() % kOnceAStep);
    for (op_ = 0; op_ < ops.size(); ++op_) {
      builder_.into(*program_.mutable_ops(), ops[op_]);
      rewrite_op(std::move(ops[op_]), placements_.ops[op_]);
    }
    // Only state can still be sharded here.
    for (int& fetch : *program_.mutable_fetches()) {
      if (!held_[fetch].is_sharded()) continue;
      pb::Op last;
      last.set_position(std::max(graph_.positions(fetch).last, 0));
      builder_.into(*program_.mutable_ops(), last);
      fetch = join(fetch, held_[fetch], add_whole(fetch));
    }
    return std::move(program_);
  }

 private:
  using Form = OpPlacements::Form;

  /// A value that is the sum of the ranks' `part`, and of a replicated term unless that is -1.
  struct PartialSum {
    int part = -1;
    int term = -1;
  };

  void rewrite_op(pb::Op op, const OpPlacements& planned) {
    if (planned.form == Form::kSumOfPartials) return add_partials(op);
    const std::vector<int> outputs = outputs_of(op);
    // By unsharded variable, what the op reads or writes in its place.
    std::map<int, int> locals;
    if (!planned.outputs.empty() && planned.form == Form::kPlain) scale_arguments(op, planned);
    convert_inputs(op, planned, locals);
    for (const int output : outputs) locals[output] = add_result(output, planned, locals);
    const auto local_of = [&](int index) { return locals.contains(index) ? locals[index] : index; };
    const std::vector<int> writes(op.writes().begin(), op.writes().end());
    Values arguments = std::move(*op.mutable_arguments());
    op.clear_arguments();
    renumber(op, local_of);
    *op.mutable_arguments() = std::move(arguments);

    append(std::move(op), planned);
    for (const int output : outputs) {
      if (held_[output].is_partial()) partials_[output] = {output};
      if (locals[output] != output) convert_result(locals[output], given(planned, output), output);
    }
    for (const int written : writes) {
      if (local_of(written) == written) continue;
      builder_.call_in_place(
          "aten::copy_",
          {variable_value(written), take(locals[written], held_[written]), boolean_value(false)});
    }
  }

  void scale_arguments(pb::Op& op, const OpPlacements& planned) {
    const Placement& first = planned.outputs.begin()->second;
    if (!first.is_sharded()) return;
    shard_of(first).scale_arguments(builder_, op, *analysis_.axes[op_], graph_.variables(),
                                    first.dim);
  }

  void convert_inputs(pb::Op& op, const OpPlacements& planned, std::map<int, int>& locals) {
    const auto convert = [&](pb::Value& value, int argument, int item) {
      // The arithmetic of a scaled size has new variables.
      if (!value.has_variable() || value.variable() >= std::ssize(held_)) return;
      const auto listed = std::ranges::find_if(planned.inputs, [&](const auto& input) {
        return input.argument == argument && input.item == item;
      });
      const int input = value.variable();
      const Placement wanted = listed != planned.inputs.end() ? listed->placement : Placement();
      if (planned.form == Form::kWholeDraw && is_same_split(held_[input], wanted)) {
        locals[input] = pad(input, wanted);
      } else if (planned.form == Form::kWholeDraw || wanted.is_replicated()) {
        // An op that writes a tensor must read the same copy of it through all its arguments.
        if (!locals.contains(input) || !planned.inputs.empty()) locals[input] = whole(input);
      } else if (wanted.is_partial()) {
        locals[input] = partials_.at(input).part;
      } else {
        locals[input] =
            is_same_split(held_[input], wanted) ? input : take(whole(input), wanted).index;
      }
      value.set_variable(locals[input]);
    };
    for (int i = 0; i < op.arguments_size(); ++i) {
      pb::Value& argument = *op.mutable_arguments(i);
      convert(argument, i, -1);
      for (int item = 0; item < argument.list().items_size(); ++item)
        convert(*argument.mutable_list()->mutable_items(item), i, item);
    }
  }

  static Placement given(const OpPlacements& planned, int output) {
    const auto listed = planned.outputs.find(output);
    const bool is_whole = listed == planned.outputs.end() || planned.form == Form::kWholeDraw;
    return is_whole ? Placement() : listed->second;
  }

  /// Returns the variable that gets the op's result: `output` itself, unless it must be converted.
  int add_result(int output, const OpPlacements& planned, const std::map<int, int>& locals) {
    const Placement placement = given(planned, output);
    int result = output;
    if (placement.kind != held_[output].kind) {
      result = builder_.add(graph_[output]);
      builder_.variable(result).clear_name();
      if (placement.is_sharded())
        shrink_to(shard_of(placement), placement.dim, builder_.variable(result));
    }
    for (const int input : inputs_of(graph_.op(op_))) {
      if (graph_[input].storage() == graph_[output].storage())
        builder_.variable(result).set_storage(builder_[locals.at(input)].storage());
    }
    return result;
  }

  void convert_result(int result, const Placement& placement, int output) {
    describe_as_new(output);
    if (placement.is_partial()) {
      reduce({result}, output);
    } else if (placement.is_sharded()) {
      join(result, placement, output);
    } else {
      shard_of(held_[output]).take(builder_, result, held_[output], output, /*may_alias=*/false);
    }
  }

  /// The variable will be the result of a conversion, and so dense and no view.
  void describe_as_new(int index) {
    pb::Variable& variable = builder_.variable(index);
    const std::string name = variable.name();
    variable = dense_like(variable);
    variable.set_name(name);
    variable.set_storage(index);
  }

  void append(pb::Op op, const OpPlacements& planned) {
    switch (planned.form) {
      case Form::kBiasAfterSum:
        return add_bias_after_sum(std::move(op));
      case Form::kLookup:
        return planned.inputs.empty() ? look_up_backward(std::move(op), planned)
                                      : look_up(std::move(op), planned);
      case Form::kSize:
        return scale_size_up(std::move(op), shard_of(planned.inputs[0].placement));
      case Form::kLoss:
        shard_loss(op, planned.inputs[0].placement);
        break;
      case Form::kSliceBackward:
        scale_slice_backward(op, planned.outputs.begin()->second);
        break;
      default:
        if (planned.inputs.empty()) break;
        if (op.type() == "aten::convolution_backward") shard_bias_gradient(op, planned);
        // A fused kernel cannot draw the whole mask, and other heads must not get the same one.
        if (ir::is_random(op) && planned.form != Form::kWholeDraw)
          op.set_random_ordinal(op.random_ordinal() + rank_ * last_ordinal_);
    }
    emit(std::move(op));
  }

  void add_partials(const pb::Op& op) {
    const int output = op.results(0).variable();
    PartialSum sum;
    const auto add_to = [&](int& total, int addend) {
      if (addend < 0) return;
      total = total < 0 ? addend : add(total, addend, add_whole(output)).index;
    };
    for (const int input : inputs_of(op)) {
      const PartialSum each =
          held_[input].is_partial() ? partials_.at(input) : PartialSum{-1, input};
      add_to(sum.part, each.part);
      add_to(sum.term, each.term);
    }
    if (held_[output].is_partial()) {
      partials_[output] = sum;
    } else {
      reduce(sum, output);
    }
  }

  void add_bias_after_sum(pb::Op op) {
    const ir::Var output = op.results(0);
    PartialSum sum{builder_.add(dense_like(builder_[output]))};
    op.mutable_results(0)->set_variable(sum.part);
    if (has_trait(op, ir::kConvolution)) {
      const ir::Var bias = op.arguments(2);
      op.mutable_arguments(2)->Clear();
      std::vector<int64_t> sizes(builder_[output].sizes_size() - 1, 1);
      sizes[0] = builder_[bias].sizes(0);
      sum.term = builder_.compute("aten::view", {bias, integers_value(sizes)},
                                  builder_.view_of(bias, sizes));
    } else {
      sum.term = op.arguments(0).variable();
      const std::string type = op.type() == "aten::addmm" ? "aten::mm" : "aten::bmm";
      ir::Builder::replace(op, type, {op.arguments(1), op.arguments(2)});
    }
    emit(std::move(op));
    reduce(sum, output);
  }

  void shard_bias_gradient(pb::Op& op, const OpPlacements& planned) {
    const ir::Var gradient = op.arguments(0);
    const ir::Var of_bias = op.results(2);
    if (of_bias < 0) return;
    *op.mutable_arguments(3) = integers_value({builder_[gradient].sizes(1)});
    if (planned.outputs.contains(graph_.op(op_).results(2).variable())) return;
    // The kernel's sum could round differently on ranks whose shards differ in size.
    std::vector<int64_t> dims(builder_[gradient].sizes_size());
    std::iota(dims.begin(), dims.end(), 0);
    std::erase(dims, 1);
    builder_.call("aten::sum.dim_IntList",
                  {gradient, integers_value(dims), boolean_value(false), {}}, {of_bias});
    op.mutable_results(2)->Clear();
    op.mutable_arguments()->rbegin()->mutable_list()->mutable_items(2)->set_boolean(false);
  }

  /// Gives zeros for the ids of other ranks' rows.
  void look_up(pb::Op op, const OpPlacements& planned) {
    const ir::Var rows = op.results(0);
    const auto [ids, is_foreign] = local_ids(op.arguments(1), planned.inputs[0].placement);
    *op.mutable_arguments(1) = ids;
    op.mutable_arguments(2)->set_integer(-1);
    emit(std::move(op));
    builder_.call_in_place("aten::masked_fill_.Scalar", {rows, is_foreign, integer_value(0)});
  }

  void look_up_backward(pb::Op op, const OpPlacements& planned) {
    const Placement& table = planned.outputs.begin()->second;
    const auto [ids, is_foreign] = local_ids(op.arguments(1), table);
    pb::Variable masked = dense_like(builder_[op.arguments(0)]);
    strides_in(masked).Clear();
    *op.mutable_arguments(0) = builder_.compute("aten::masked_fill.Scalar",
                                                {op.arguments(0), is_foreign, integer_value(0)},
                                                builder_.add(std::move(masked)));
    const auto [begin, end] = shard_of(table).ranges(table, 1, 0).front();
    const int64_t padding = op.arguments(3).integer();
    *op.mutable_arguments(1) = ids;
    *op.mutable_arguments(2) = integer_value(end - begin);
    *op.mutable_arguments(3) =
        integer_value(padding >= begin && padding < end ? padding - begin : -1);
    emit(std::move(op));
  }

  /// On a GPU this op makes the host wait, so the backward pass reuses its results.
  std::pair<ir::Var, ir::Var> local_ids(ir::Var ids, const Placement& table) {
    const auto key = std::tuple(ids.index, table.origin, table.period());
    if (const auto known = local_ids_.find(key); known != local_ids_.end()) return known->second;
    const auto found = shard_of(table).local_ids(builder_, ids, table.period());
    if (graph_.is_unchanged_from(op_, ids)) local_ids_.emplace(key, found);
    return found;
  }

  void scale_size_up(pb::Op op, const RankShard& shard) {
    const ir::Var size = op.results(0);
    const ir::Var own = builder_.temporary_like(builder_[size]);
    *op.mutable_results(0) = own;
    emit(std::move(op));
    const ir::Var unit =
        builder_.compute("aten::floor_divide.Scalar", {own, integer_value(shard.end - shard.begin)},
                         builder_.temporary_like(builder_[size]));
    builder_.call("aten::mul.Scalar", {unit, integer_value(shard.units)}, {size});
  }

  void shard_loss(pb::Op& op, const Placement& classes) const {
    const std::string_view name = ir::base_name(op.type());
    const pb::Value first = integer_value(shard_of(classes).bounds(classes)[0]);
    if (name == "_log_softmax") return op.set_type(ir::kShardedLogSoftmaxOp);
    if (name == "_log_softmax_backward_data")
      return op.set_type(cat(ir::kShardedLogSoftmaxOp, "_backward"));
    *op.add_arguments() = first;
    if (has_trait(op, ir::kNllLoss)) {
      op.set_type(ir::kShardedNllLossOp);
      *op.add_arguments() = integer_value(classes.period());
      *op.add_arguments() = boolean_value(false);
      op.add_results();
    } else {
      op.set_type(cat(ir::kShardedNllLossOp, "_backward"));
      op.add_arguments();
    }
  }

  void scale_slice_backward(pb::Op& op, const Placement& placement) const {
    const RankShard& shard = shard_of(placement);
    const int64_t size = placement.period() * placement.repeats.factor;
    const int64_t begin = shard.scale(first_index(op.arguments(3).integer(), size));
    *op.mutable_arguments(1)->mutable_list()->mutable_items(placement.dim) =
        integer_value(shard.scale(size));
    *op.mutable_arguments(3) = integer_value(begin);
    *op.mutable_arguments(4) =
        integer_value(begin + builder_[op.arguments(0)].sizes(placement.dim));
  }

  /// Returns a replicated variable with the value of `index`.
  int whole(int index) {
    if (held_[index].is_replicated()) return index;
    if (held_[index].is_partial()) return reduce(partials_.at(index), add_whole(index));
    // A weight is gathered for each use, or every micro-batch in flight would hold a copy.
    if (is_persistent(graph_[graph_[index].storage()]) || !graph_.is_unchanged_from(op_, index))
      return join(index, held_[index], add_whole(index));
    const auto [entry, is_new] = gathered_.try_emplace(index);
    if (is_new) entry->second = join(index, held_[index], add_whole(index));
    return entry->second;
  }

  ir::Var reduce(PartialSum sum, ir::Var result) {
    if (sum.term < 0) return builder_.compute(ir::kAllReduceOp, {ir::Var(sum.part)}, result);
    const ir::Var reduced = builder_.add(dense_like(builder_[result]));
    return add(reduce({sum.part}, reduced), sum.term, result);
  }

  ir::Var add(ir::Var left, ir::Var right, ir::Var result) {
    return builder_.compute("aten::add.Tensor", {left, right, integer_value(1)}, result);
  }

  ir::Var join(ir::Var own, const Placement& placement, ir::Var result) {
    std::vector<int64_t> bounds;
    for (const RankShard& shard : placements_.shards[placement.origin])
      std::ranges::copy(shard.bounds(placement), std::back_inserter(bounds));
    return spread(ir::kJoinShardsOp, own, placement, bounds, result);
  }

  ir::Var pad(ir::Var own, const Placement& placement) {
    return spread(ir::kPadShardOp, own, placement, shard_of(placement).bounds(placement),
                  add_whole(own));
  }

  ir::Var spread(const char* type, ir::Var own, const Placement& placement,
                 const std::vector<int64_t>& bounds, ir::Var result) {
    return builder_.compute(type,
                            {own, integer_value(placement.dim), integer_value(placement.period()),
                             integers_value(bounds), integers_value(order_of(builder_[result]))},
                            result);
  }

  ir::Var take(ir::Var all, const Placement& placement) {
    const RankShard& shard = shard_of(placement);
    const ir::Var own = builder_.add(dense_like(builder_[all]));
    shrink_to(shard, placement.dim, builder_.variable(own));
    shard.take(builder_, all, placement, own, /*may_alias=*/!builder_[all].sparse());
    pb::Variable& taken = builder_.variable(own);
    if (taken.storage() == own.index) return own;
    const auto& strides = strides_in(builder_.variable(all));
    strides_in(taken) = strides;
    if (!strides.empty())
      taken.set_offset(builder_[all].offset() +
                       shard.bounds(placement)[0] * strides[placement.dim]);
    return own;
  }

  ir::Var add_whole(int index) { return builder_.add(dense_like(graph_[index])); }
  void emit(pb::Op op) { *program_.add_ops() = std::move(op); }
  const RankShard& shard_of(const Placement& placement) const {
    return placements_.shards[placement.origin][rank_];
  }

  const Analysis& analysis_;
  /// It has the unsharded variables, and `builder_` this rank's.
  const ir::Graph& graph_ = analysis_.graph;
  const StepPlacements& placements_;
  const std::vector<Placement>& held_ = placements_.held;
  const int rank_;
  pb::Program program_;
  ir::Builder builder_{program_};
  int op_ = 0;
  int last_ordinal_ = 0;
  std::map<int, PartialSum> partials_;
  std::map<int, int> gathered_;
  std::map<std::tuple<int, int, int64_t>, std::pair<ir::Var, ir::Var>> local_ids_;
};

}  // namespace

pb::Program rewrite_step(const Analysis& analysis, const StepPlacements& placements, int rank) {
  return StepRewriter(analysis, placements, rank).run();
}

}  // namespace tugline::sharding
