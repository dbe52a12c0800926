#include <algorithm>

#include "runtime/compiler/cost/cost.h"
#include "runtime/compiler/passes/passes.h"
#include "runtime/ir/traits.h"

namespace tugline {

void plan_cuda_graphs(Module& module) {
  // The host takes about this long to launch an op, in a bad case. Views count as ops.
  constexpr double kLaunchSeconds = 8e-6;
  for (pb::RankProgram& program : module.programs()) {
    double seconds = 0;
    int ops = 0;
    // A graph holds the addresses of weights, and a gathered weight has a new one each time.
    bool gathers = false;
    for (const pb::Body& body : program.bodies()) {
      seconds += ops_seconds(body.ops(), program.variables(), Processor::kGpu);
      ops += body.ops_size();
      gathers |= std::ranges::count(body.ops(), ir::kGatherWeightOp, &pb::Op::type) > 0;
    }
    program.set_is_launch_bound(!gathers && seconds < ops * kLaunchSeconds);
  }
}

}  // namespace tugline
