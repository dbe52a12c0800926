#include "runtime/compiler/cost/cost.h"
#include "runtime/compiler/passes/passes.h"

namespace tugline {

void plan_cuda_graphs(Module& module) {
  // The host takes about this long to launch an op, in a bad case. Views count as ops.
  constexpr double kLaunchSeconds = 8e-6;
  for (pb::RankProgram& program : module.programs()) {
    double seconds = 0;
    int ops = 0;
    for (const pb::Body& body : program.bodies()) {
      seconds += ops_seconds(body.ops(), program.variables(), Processor::kGpu);
      ops += body.ops_size();
    }
    program.set_is_launch_bound(seconds < ops * kLaunchSeconds);
  }
}

}  // namespace tugline
