#include "runtime/compiler/sharding/rewrite.h"

#include <algorithm>

#include "runtime/base/text.h"
#include "runtime/ir/builder.h"
#include "runtime/ir/traits.h"

namespace tugline::sharding {
namespace {

/// The units from `begin` up to `end`, of all `units`.
struct Share {
  int64_t begin;
  int64_t end;
  int64_t units;

  /// The first ranks take what is left over.
  static Share of(int64_t units, int degree, int rank) {
    const auto first = [&](int64_t r) {
      return r * (units / degree) + std::min(r, units % degree);
    };
    return {first(rank), first(rank + 1), units};
  }

  int64_t scale(int64_t size) const { return size / units * (end - begin); }

  std::vector<Range> ranges(const Split& split, int64_t repeats, int64_t offset) const {
    std::vector<Range> all;
    for (int64_t i = 0; i < repeats; ++i) {
      for (const int64_t piece : split.pieces) {
        all.emplace_back(offset + piece / units * begin, offset + piece / units * end);
        offset += piece;
      }
    }
    return all;
  }
};

pb::Value& place_of(const Operand& input, pb::Op& op) {
  pb::Value& argument = *op.mutable_arguments(input.argument);
  return input.item < 0 ? argument : *argument.mutable_list()->mutable_items(input.item);
}

class Rewriter {
 public:
  Rewriter(const Graph& graph, const Plan& plan, int degree, int rank)
      : graph_(graph), plan_(plan), degree_(degree), rank_(rank), result_{graph.program, {}, {}} {}

  ShardedProgram run() {
    program_.clear_ops();
    for (int i = 0; i < graph_.program.ops_size(); ++i) {
      served_ = &graph_.program.ops(i);
      if (const auto step = plan_.steps.find(i); step != plan_.steps.end()) {
        share_ = Share::of(plan_.units.at(step->second.start), degree_, rank_);
        rewrite_step(*graph_.axes[i], step->second);
      } else {
        *program_.add_ops() = *served_;
      }
    }
    return std::move(result_);
  }

 private:
  void rewrite_step(const Axes& axes, const Step& step) {
    pb::Op op = *served_;
    for (const Need& need : step.needs) {
      const Operand& input = axes.inputs[need.input];
      place_of(input, op).set_variable(need.source ? fetch_share(*need.source)
                                                   : take_share(input.variable, need.split));
    }
    if (step.ending == Step::Ending::kStaysSplit) {
      const Operand& first = axes.outputs[0];
      scale_arguments(op, axes, first.labels, plan_.splits[first.variable]->dim);
      for (const Operand& output : axes.outputs) {
        if (op.writes().empty()) shrink(output.variable, plan_.splits[output.variable]->dim);
      }
      append(std::move(op));
      return;
    }

    const int whole = axes.outputs[0].variable;
    const int own = add_like(whole);
    op.mutable_results(0)->set_variable(own);
    if (step.ending == Step::Ending::kAllGather) {
      const int dim = axes.outputs[0].dim_of(kGiven);
      shrink(own, dim);
      std::vector<int64_t> sizes(degree_);
      for (int r = 0; r < degree_; ++r) {
        sizes[r] = Share::of(share_.units, degree_, r).scale(graph_.variable(whole).sizes(dim));
      }
      append(std::move(op));
      call(ir::kAllGatherOp, {variable_value(own), integer_value(dim), integers_value(sizes)},
           {whole});
      return;
    }
    if (axes.kind == Axes::Kind::kLookup) {
      look_up(std::move(op), axes, own);
    } else {
      if (rank_ > 0 && axes.inputs.size() > 2) drop_addend(op, axes.inputs[2]);
      append(std::move(op));
    }
    call(ir::kAllReduceOp, {variable_value(own)}, {whole});
  }

  /// Gives zeros for the ids of other ranks' rows.
  void look_up(pb::Op op, const Axes& axes, int rows) {
    const int ids = axes.inputs[1].variable;
    const int64_t count = graph_.variable(axes.inputs[0].variable).sizes(0);
    const auto [begin, end] = share_.ranges({.pieces = {count}}, 1, 0).front();
    const int own_ids = add_like(ids);
    const int is_foreign = add_like(ids);
    variable(is_foreign).set_dtype("bool");
    variable(is_foreign).add_sizes(1);
    call(ir::kOwnIdsOp,
         {variable_value(ids), integer_value(begin), integer_value(end), integer_value(count)},
         {own_ids, is_foreign});
    op.mutable_arguments(1)->set_variable(own_ids);
    op.mutable_arguments(2)->set_integer(-1);
    append(std::move(op));
    pb::Op fill;
    ir::Builder::replace_in_place(
        fill, "aten::masked_fill_.Scalar",
        {variable_value(rows), variable_value(is_foreign), integer_value(0)});
    fill.add_results();
    append(std::move(fill));
  }

  /// Only the first rank adds it.
  void drop_addend(pb::Op& op, const Operand& addend) const {
    auto& arguments = *op.mutable_arguments();
    if (plain_name(op) == "convolution") {
      arguments[addend.argument].Clear();
    } else if (op.type() == "aten::addmm" && arguments[4].integer() == 1 &&
               graph_.is_weight(addend.variable)) {
      op.set_type("aten::mm");
      arguments.DeleteSubrange(3, 2);
      arguments.DeleteSubrange(0, 1);
    } else {
      // It still reads it, or pruning might take a collective from this rank alone.
      arguments[3] = integer_value(0);
    }
  }

  /// Of an op whose result, which has those labels, is split on `dim`.
  void scale_arguments(pb::Op& op, const Axes& axes, const std::vector<int>& labels, int dim) {
    if (axes.kind == Axes::Kind::kView || axes.kind == Axes::Kind::kExpand) {
      scale(*op.mutable_arguments(1)->mutable_list()->mutable_items(dim));
    }
    if (axes.kind != Axes::Kind::kCut || labels[dim] != kWhole) return;
    const std::vector<Range> ranges = ranges_taken(op, axes, graph_.program.variables());
    std::vector<int64_t> sizes(ranges.size());
    std::ranges::transform(ranges, sizes.begin(),
                           [&](Range range) { return share_.scale(range.second - range.first); });
    if (plain_name(op) == "slice") {
      *op.mutable_arguments(2) = integer_value(share_.scale(ranges[0].first));
      *op.mutable_arguments(3) = integer_value(share_.scale(ranges[0].second));
    } else {
      op.set_type("aten::split_with_sizes");
      *op.mutable_arguments(1) = integers_value(sizes);
    }
  }

  void scale(pb::Value& size) {
    if (size.has_integer()) {
      if (size.integer() != -1) size.set_integer(share_.scale(size.integer()));
      return;
    }
    const int unit = add_like(size.variable());
    const int own = add_like(size.variable());
    call("aten::floor_divide.Scalar", {size, integer_value(share_.units)}, {unit});
    call("aten::mul.Scalar", {variable_value(unit), integer_value(share_.end - share_.begin)},
         {own});
    size.set_variable(own);
  }

  int take_share(int whole, const Split& split) {
    const int own = add_like(whole);
    shrink(own, split.dim);
    std::vector<int64_t> bounds;
    for (const auto& [begin, end] : share_.ranges(split, 1, 0)) {
      bounds.insert(bounds.end(), {begin, end});
    }
    const pb::Value dim = integer_value(split.dim);
    if (split.repeats == Size{1} && split.pieces.size() == 1) {
      variable(own).set_storage(variable(whole).storage());
      call("aten::slice.Tensor",
           {variable_value(whole), dim, integer_value(bounds[0]), integer_value(bounds[1]),
            integer_value(1)},
           {own});
    } else {
      call(ir::kTakeShardOp,
           {variable_value(whole), dim, integer_value(split.period()), integers_value(bounds)},
           {own});
    }
    return own;
  }

  /// Repeats the source's ops on the share of its root.
  int fetch_share(const Source& source) {
    int own = source.root;
    if (graph_.is_weight(own)) {
      own = slice_weight(source);
    } else if (cache_shares_.insert(own).second) {
      shrink(own, source.split.dim);
    }
    for (const Source::Link& link : source.links) {
      const Axes& axes = *graph_.axes[link.op];
      pb::Op op = graph_.program.ops(link.op);
      const int made = add_like(link.result);
      shrink(made, link.split.dim);
      const int input = axes.inputs[0].variable;
      if (graph_.variable(link.result).storage() == graph_.variable(input).storage()) {
        variable(made).set_storage(variable(own).storage());
      }
      scale_arguments(op, axes, axes.outputs[0].labels, link.split.dim);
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

  int slice_weight(const Source& source) {
    const Split& split = source.split;
    WeightPart part{graph_.variable(source.root).name(), {}};
    part.slice.set_dim(split.dim);
    std::string name = cat(part.source, "[");
    for (int dim = 0; dim < split.dim; ++dim) name += ":,";
    int64_t size = 0;
    for (const auto& [begin, end] : share_.ranges(split, split.repeats.factor, source.offset)) {
      pb::Slice::Range& range = *part.slice.add_ranges();
      range.set_begin(begin);
      range.set_end(end);
      name += cat(size > 0 ? "+" : "", begin, ":", end);
      size += end - begin;
    }
    name += "]";
    if (const auto known = slices_.find(name); known != slices_.end()) return known->second;

    const int index = slices_[name] = add_like(source.root);
    result_.parts[name] = std::move(part);
    pb::Variable& slice = variable(index);
    slice.set_name(name);
    slice.set_kind(pb::Variable::STATE);
    slice.set_sizes(split.dim, size);
    slice.mutable_strides()->Resize(slice.sizes_size(), 1);
    for (int dim = slice.sizes_size() - 1; dim > 0; --dim) {
      slice.set_strides(dim - 1, slice.strides(dim) * slice.sizes(dim));
    }
    return index;
  }

  /// A temporary with memory of its own, and the sizes of that variable's whole.
  int add_like(int original) {
    pb::Variable& added = *program_.add_variables();
    added.set_dtype(graph_.variable(original).dtype());
    *added.mutable_sizes() = graph_.variable(original).sizes();
    added.set_storage(program_.variables_size() - 1);
    return added.storage();
  }

  void shrink(int index, int dim) {
    pb::Variable& shrunk = variable(index);
    shrunk.set_sizes(dim, share_.scale(shrunk.sizes(dim)));
    shrunk.clear_strides();
    shrunk.clear_offset();
  }

  void call(const std::string& type, std::initializer_list<pb::Value> arguments,
            std::initializer_list<int> results) {
    pb::Op op;
    ir::Builder::replace(op, type, arguments);
    for (const int index : results) *op.add_results() = variable_value(index);
    append(std::move(op));
  }

  void append(pb::Op op) {
    op.set_position(served_->position());
    op.set_module(served_->module());
    op.set_source(served_->source());
    *program_.add_ops() = std::move(op);
  }

  pb::Variable& variable(int index) { return *program_.mutable_variables(index); }

  const Graph& graph_;
  const Plan& plan_;
  const int degree_;
  const int rank_;
  ShardedProgram result_;
  pb::Program& program_ = result_.program;
  /// The op that is being rewritten, and this rank's share of it.
  const pb::Op* served_ = nullptr;
  Share share_{};
  std::map<std::string, int> slices_;
  std::set<int> cache_shares_;
};

}  // namespace

ShardedProgram rewrite(const Graph& graph, const Plan& plan, int degree, int rank) {
  return Rewriter(graph, plan, degree, rank).run();
}

}  // namespace tugline::sharding
