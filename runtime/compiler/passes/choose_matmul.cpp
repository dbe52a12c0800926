#include <cstdlib>
#include <string>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/casts.h"
#include "runtime/compiler/passes/own_ops.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/matmul.h"

namespace tugline {

MatmulKernel matmul_for_this_cpu() {
  const char* setting = std::getenv("TUGLINE_MATMUL");
  const std::string choice = setting != nullptr ? setting : "";
  if (choice.empty()) return cpu::are_fast() ? MatmulKernel::kOwn : MatmulKernel::kBlas;
  if (choice != "onednn" && choice != "blas") {
    throw Error(pb::Failure::CONFIG, "TUGLINE_MATMUL is '", choice, "'; use onednn or blas");
  }
  return choice == "onednn" && has_onednn_matmul() ? MatmulKernel::kOnednn : MatmulKernel::kBlas;
}

void choose_matmul(ir::MutableGraph& graph, MatmulKernel kernel) {
  if (kernel == MatmulKernel::kBlas) return;
  for (pb::Op& op : graph.ops()) {
    if (op.type() == ir::kHeadLossOp) {
      const ir::Var hidden = op.arguments(ir::HeadLossArgument::kHidden);
      if (kernel == MatmulKernel::kOwn ? is_float_or_half(graph, hidden) : graph.is_float(hidden))
        op.mutable_arguments(ir::HeadLossArgument::kKernel)->set_integer(static_cast<int>(kernel));
    }
    const bool takes_halves = kernel == MatmulKernel::kOwn && has_trait(op, ir::kOwnMatmul);
    if (to_own_matmul(op, graph) || (takes_halves && to_own_half_matmul(op, graph)))
      op.mutable_arguments(ir::MatmulArgument::kKernel)->set_integer(static_cast<int>(kernel));
  }
}

}  // namespace tugline
