#include "runtime/ctr/gpu_budget.h"

#include <algorithm>

#include "runtime/base/error.h"
#include "runtime/ctr/scores.h"
#include "runtime/ctr/sparse_operators.h"
#include "runtime/device/gpu.h"
#include "runtime/ir/ops.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

// The rest is for the buffers of NCCL and cuBLAS, and for the allocator's gaps.
constexpr double kUsableFraction = 0.8;

int64_t variable_bytes(const pb::Variable& variable) {
  return element_count(variable) *
         static_cast<int64_t>(c10::elementSize(parse_dtype(variable.dtype())));
}

/// It assumes that nothing is freed, because a CUDA graph keeps its memory.
int64_t dense_model_bytes(const pb::DenseModel& model) {
  int64_t bytes = 0;
  for (const pb::Program* program : {&model.train(), &model.predict()}) {
    for (int i = 0; i < program->variables_size(); ++i) {
      const pb::Variable& variable = program->variables(i);
      // With a gradient come Adam's two moments.
      const int64_t copies = variable.kind() == pb::Variable::GRADIENT ? 3 : 1;
      if (variable.storage() == i) bytes += copies * variable_bytes(variable);
    }
  }
  return bytes;
}

/// The bytes for one example. Outputs are held twice: for each step, and concatenated.
int64_t kept_output_bytes(const pb::OpenWorker& setup) {
  const pb::Program& program = setup.model().predict();
  int64_t bytes = 0;
  for (const int fetch : program.fetches()) bytes += variable_bytes(program.variables(fetch));
  return 2 * bytes / setup.options().batch_size();
}

}  // namespace

GpuBudget gpu_budget_for_pass(const pb::OpenWorker& setup, const std::vector<pb::GpuInfo>& gpus) {
  const pb::TrainerOptions& options = setup.options();
  const int64_t fixed =
      dense_model_bytes(setup.model()) +
      ScoreAccumulator::counters_size(options.auc_buckets()) * int64_t{sizeof(double)};
  int64_t budget = options.gpu_memory_bytes() > 0 ? options.gpu_memory_bytes() : INT64_MAX;
  for (const pb::GpuInfo& gpu : gpus) {
    const int64_t sharers = std::ranges::count(gpus, gpu.identity(), &pb::GpuInfo::identity);
    const int64_t free_bytes = gpu.free_bytes() / sharers;
    budget = std::min(
        budget, static_cast<int64_t>(kUsableFraction * static_cast<double>(free_bytes)) - fixed);
    if (budget > 0) continue;
    throw Error(pb::Failure::CONFIG, "GPU ", gpu.index(), " has ", free_bytes >> 20,
                " MB free for each of its workers, and the dense model may take ", fixed >> 20,
                " MB, which leaves too little for the rows; lower batch_size");
  }
  auto bytes_of = [device = device_of(gpus.at(0).index()), table = setup.table().options(),
                   bags = int64_t{options.batch_size()} * options.slots(),
                   output_bytes = kept_output_bytes(setup)](const PartSizes& part) {
    // The keys only size the scratch memory, which the scores of all examples also use.
    return call_sparse("pass_bytes",
                       {device, sparse_optimizer(table), table.dim(), part.rows,
                        part.step_bytes + part.examples * output_bytes,
                        std::max(part.keys, part.examples), bags, part.requested, part.served})
        .toInt();
  };
  return {budget / 2, bytes_of};
}

}  // namespace tugline
