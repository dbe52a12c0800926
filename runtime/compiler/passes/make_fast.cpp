#include "runtime/compiler/passes/fast_passes.h"
#include "runtime/compiler/passes/rewrites.h"
#include "runtime/kernels/cpu/kernels.h"

namespace tugline {

void make_fast(pb::Program& program, FastOptions options) {
  std::vector<void (*)(pb::Program&)> passes;
  if (!options.on_gpus) passes.push_back(convolve_by_product);
  if (options.sums_apart) passes.push_back(split_gradient_sums);
  passes.push_back(fuse_accumulation);
  passes.push_back(options.on_gpus ? pad_matmuls : fold_transposes);
  if (options.for_cuda) passes.push_back(fuse_elementwise_for_cuda);
  if (!options.on_gpus && cpu::are_fast()) {
    passes.insert(passes.end(), {accumulate_rows, fuse_cross_entropy, substitute_kernels,
                                 fuse_rectifiers, fuse_elementwise});
  }
  for (const auto pass : passes) {
    pass(program);
    prune(program);
  }
}

}  // namespace tugline
