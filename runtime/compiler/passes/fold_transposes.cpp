#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/writing.h"
#include "runtime/ir/sources.h"

namespace tugline {

void fold_transposes(pb::Program& program) {
  const Sources sources(program);
  for (pb::Op& op : *program.mutable_ops()) {
    if (!make_product(op, program.variables())) continue;
    for (const int side : {0, 1}) {
      pb::Value& factor = *op.mutable_arguments(ProductArgument::kLeft + side);
      pb::Value& flag = *op.mutable_arguments(ProductArgument::kTransposesLeft + side);
      while (const pb::Op* t = sources.source(factor, "aten::t")) {
        if (!sources.keeps_shape(factor)) break;
        factor = t->arguments(0);
        flag.set_boolean(!flag.boolean());
      }
    }
  }
}

}  // namespace tugline
