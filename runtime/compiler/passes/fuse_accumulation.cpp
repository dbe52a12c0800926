#include <algorithm>
#include <vector>

#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/ir/sources.h"

namespace tugline {
namespace {

/// What `value` is a reshape of, if only that reads it and `sum` could as well have its shape.
const pb::Value& before_reshape(const Sources& sources, const pb::Value& value,
                                const pb::Value& sum) {
  const pb::Op* reshape = sources.sole_source(value, "aten::view");
  if (reshape == nullptr) reshape = sources.sole_source(value, "aten::_unsafe_view");
  return reshape != nullptr && is_contiguous(sources[sum]) ? reshape->arguments(0) : value;
}

/// Calls `fuse(sum, addend)` for each addition to a gradient. Where that makes the addend's source
/// add to the sum itself, in the place where its operands are known to be unchanged, it returns
/// true, and the addition goes.
template <class Fuse>
void fuse_additions(pb::Program& program, const Sources& sources, const Fuse& fuse) {
  std::vector<bool> doomed(program.ops_size());
  for (int i = 0; i < program.ops_size(); ++i) {
    const pb::Op& op = program.ops(i);
    if (!sources.adds_to_gradient(op)) continue;
    const pb::Value& sum = op.arguments(0);
    if (!fuse(sum, before_reshape(sources, op.arguments(1), sum))) continue;
    doomed[i] = true;
    // The views between the source and the addition.
    for (int at = sources.maker(op.arguments(1)); program.ops(at).writes().empty();
         at = sources.maker(program.ops(at).arguments(0))) {
      doomed[at] = true;
    }
  }
  erase_ops(*program.mutable_ops(), doomed);
}

}  // namespace

void fuse_accumulation(pb::Program& program) {
  const Sources sources(program);
  fuse_additions(program, sources, [&](const pb::Value& sum, pb::Value addend) {
    // Autograd wraps the product in transposes that mostly cancel.
    bool transposed = false;
    while (const pb::Op* t = sources.sole_source(addend, "aten::t")) {
      addend = t->arguments(0);
      transposed = !transposed;
    }
    pb::Op* product = sources.sole_source(addend, "aten::mm");
    if (product == nullptr) return false;
    set_call(*product, kAddProductOp,
             {sum, product->arguments(transposed ? 1 : 0), product->arguments(transposed ? 0 : 1),
              boolean_value(transposed), boolean_value(transposed), integer_value(0)},
             {sum.variable()});
    return true;
  });
}

void accumulate_rows(pb::Program& program) {
  const Sources sources(program);
  fuse_additions(program, sources, [&](const pb::Value& sum, const pb::Value& addend) {
    if (!sources.is_plain(sum)) return false;
    if (pb::Op* op = sources.sole_source(addend, "aten::sum.dim_IntList")) {
      const pb::Value rows = op->arguments(0);
      const auto& dims = op->arguments(1).list().items();
      if (!sources.is_float(rows) || sources[rows].sizes_size() != 2 || dims.size() != 1 ||
          !is_literal(dims[0], 0)) {
        return false;
      }
      set_call(*op, "tugline::add_all_rows_", {sum, rows}, {sum.variable()});
      return true;
    }
    pb::Op* op = sources.sole_source(addend, "aten::embedding_dense_backward");
    // Its last argument scales rows by their frequency.
    if (op == nullptr || op->arguments(4).boolean() ||
        !std::ranges::equal(sources[addend].sizes(), sources[sum].sizes())) {
      return false;
    }
    set_call(*op, "tugline::add_to_rows_",
             {sum, op->arguments(0), op->arguments(1), op->arguments(3)}, {sum.variable()});
    return true;
  });
}

}  // namespace tugline
