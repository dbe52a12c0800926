#include <cstdlib>
#include <string>

#include "runtime/base/error.h"
#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/writing.h"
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
  return choice == "onednn" && has_onednn_product() ? MatmulKernel::kOnednn : MatmulKernel::kBlas;
}

void choose_matmul(pb::RankProgram& program, MatmulKernel kernel) {
  if (kernel == MatmulKernel::kBlas) return;
  for (pb::Body& body : *program.mutable_bodies()) {
    for (pb::Op& op : *body.mutable_ops()) {
      if (make_product(op, program.variables()))
        op.mutable_arguments(ProductArgument::kKernel)->set_integer(static_cast<int>(kernel));
    }
  }
}

}  // namespace tugline
