#include "runtime/compiler/sharding/rank_shard.h"

#include <algorithm>

namespace tugline::sharding {
namespace {

void scale_size(ir::Builder& builder, const RankShard& shard, pb::Value& size) {
  if (size.has_integer()) {
    if (size.integer() != -1) size.set_integer(shard.scale(size.integer()));
    return;
  }
  const ir::Var unit = builder.temporary_like(builder[size]);
  const ir::Var own = builder.temporary_like(builder[size]);
  builder.call("aten::floor_divide.Scalar", {size, integer_value(shard.units)}, {unit});
  builder.call("aten::mul.Scalar", {unit, integer_value(shard.end - shard.begin)}, {own});
  size.set_variable(own);
}

}  // namespace

RankShard RankShard::of(int64_t units, int degree, int rank) {
  const auto [begin, end] = ir::even_shard(units, degree, rank);
  return {begin, end, units};
}

std::vector<ir::Range> RankShard::ranges(const ir::Placement& placement, int64_t repeats,
                                         int64_t offset) const {
  std::vector<ir::Range> all;
  for (int64_t i = 0; i < repeats; ++i) {
    for (const int64_t block : placement.blocks) {
      all.emplace_back(offset + block / units * begin, offset + block / units * end);
      offset += block;
    }
  }
  return all;
}

std::vector<int64_t> RankShard::bounds(const ir::Placement& placement) const {
  std::vector<int64_t> all;
  for (const auto& [from, to] : ranges(placement, 1, 0)) all.insert(all.end(), {from, to});
  return all;
}

void RankShard::scale_arguments(ir::Builder& builder, pb::Op& op, const Axes& axes,
                                const Variables& variables, int dim) const {
  if (axes.kind == Axes::Kind::kView || axes.kind == Axes::Kind::kExpand) {
    scale_size(builder, *this, *op.mutable_arguments(1)->mutable_list()->mutable_items(dim));
  }
  if (axes.kind != Axes::Kind::kSlice || axes.outputs[0].labels[dim] != kWhole) return;
  const std::vector<ir::Range> taken = ranges_taken(op, axes, variables);
  std::vector<int64_t> sizes(taken.size());
  std::ranges::transform(taken, sizes.begin(),
                         [&](ir::Range range) { return scale(range.second - range.first); });
  if (ir::base_name(op.type()) == "slice") {
    *op.mutable_arguments(2) = integer_value(scale(taken[0].first));
    *op.mutable_arguments(3) = integer_value(scale(taken[0].second));
  } else {
    op.set_type("aten::split_with_sizes");
    *op.mutable_arguments(1) = integers_value(sizes);
  }
}

void RankShard::take(ir::Builder& builder, ir::Var whole, const ir::Placement& placement,
                     ir::Var own, bool may_alias) const {
  const std::vector<int64_t> at = bounds(placement);
  const pb::Value dim = integer_value(placement.dim);
  if (may_alias && placement.repeats == ir::SymSize{1} && placement.blocks.size() == 1) {
    builder.variable(own).set_storage(builder[whole].storage());
    builder.call("aten::slice.Tensor",
                 {whole, dim, integer_value(at[0]), integer_value(at[1]), integer_value(1)}, {own});
  } else {
    builder.call(ir::kTakeShardOp,
                 {whole, dim, integer_value(placement.period()), integers_value(at)}, {own});
  }
}

std::pair<ir::Var, ir::Var> RankShard::local_ids(ir::Builder& builder, ir::Var ids,
                                                 int64_t count) const {
  const auto [from, to] = ranges({.blocks = {count}}, 1, 0).front();
  const ir::Var local = builder.temporary_like(builder[ids]);
  const ir::Var is_foreign = builder.temporary_like(builder[ids]);
  builder.variable(is_foreign).set_dtype("bool");
  builder.variable(is_foreign).add_sizes(1);
  builder.call(ir::kLocalIdsOp, {ids, integer_value(from), integer_value(to), integer_value(count)},
               {local, is_foreign});
  return {local, is_foreign};
}

pb::Value& place_of(const Operand& input, pb::Op& op) {
  pb::Value& argument = *op.mutable_arguments(input.argument);
  return input.item < 0 ? argument : *argument.mutable_list()->mutable_items(input.item);
}

}  // namespace tugline::sharding
