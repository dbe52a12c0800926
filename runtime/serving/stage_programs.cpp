#include "runtime/serving/stage_programs.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros.h>

#include "runtime/compiler/passes/pipeline.h"
#include "runtime/device/gpu.h"
#include "runtime/exec/executor.h"
#include "runtime/serving/export_weights.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

std::vector<at::Tensor> empty_cache_of(const pb::StagePlan::Part& part) {
  const pb::RankProgram& program = part.program();
  std::vector<at::Tensor> cache;
  int feed = program.feeds_size() - part.growing_dims_size();
  for (const int dim : part.growing_dims()) {
    const pb::Variable& variable = program.variables(program.feeds(feed++));
    std::vector<int64_t> sizes(variable.sizes().begin(), variable.sizes().end());
    if (dim >= 0) sizes.at(dim) = 0;
    cache.push_back(at::zeros(sizes, parse_dtype(variable.dtype())));
  }
  return cache;
}

RandomStream random_of(const Batch& batch) { return {0, batch.header.number(), 0}; }

}  // namespace

StagePrograms::StagePrograms(pb::StagePlan plan, const TensorBundle& given, const Gpu* gpu)
    : paged_cache_(plan.kv_blocks()) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  NarrowWeights narrow = plan.folder().empty() ? NarrowWeights() : read_weights(plan, state_);
  for (int i = 0; i < std::ssize(given.tensors); ++i)
    state_[plan.weights(i).name()] = copy_with_layout(given.tensors[i]);
  std::vector<pb::RankProgram> programs;
  for (pb::StagePlan::Part& part : *plan.mutable_parts()) {
    parts_.push_back({nullptr, empty_cache_of(part), part.sends_whole_storages(), part.is_paged()});
    programs.push_back(std::move(*part.mutable_program()));
  }
  add_narrow_weights(std::move(narrow), programs, state_);
  PassOptions options{.fast = true, .device = gpu != nullptr ? gpu->device() : c10::kCPU};
  run_passes(PassPhase::kOptimize, programs, options, &state_);
  for (auto& [name, weight] : state_) weight = moved_to(options.device, weight);
  for (size_t i = 0; i < parts_.size(); ++i) {
    options.batch_invariant = parts_[i].is_paged;
    parts_[i].executor = make_executor(std::move(programs[i]), state_, options,
                                       gpu != nullptr ? gpu->graphs() : nullptr);
  }
}

StagePrograms::~StagePrograms() = default;

void StagePrograms::run(Batch& batch, const std::atomic<bool>& stop) {
  const Part& part = parts_.at(batch.header.part());
  part.is_paged ? run_paged(part, batch, stop) : run_in_lockstep(part, batch, stop);
}

void StagePrograms::run_paged(const Part& part, Batch& batch, const std::atomic<bool>& stop) {
  std::vector<PagedChunk> chunks;
  for (const pb::BatchMember& member : batch.header.members()) {
    const auto& blocks = member.blocks();
    chunks.push_back({member.past(), member.count(), std::span(blocks.data(), blocks.size())});
  }
  const PagedBatch current(paged_cache_, std::move(chunks));
  batch.tensors = part.executor->run_once(batch.tensors, random_of(batch), stop);
}

void StagePrograms::run_in_lockstep(const Part& part, Batch& batch, const std::atomic<bool>& stop) {
  const auto& members = batch.header.members();
  const auto cache_size = std::ssize(part.empty_cache);
  std::vector<at::Tensor> feeds;
  auto given = batch.tensors.begin();
  for (const pb::BatchMember& member : members) {
    const auto share = std::ssize(batch.tensors) / members.size();
    feeds.insert(feeds.end(), given, given + share);
    given += share;
    if (cache_size == 0) continue;
    const auto& cache = member.past() == 0 ? part.empty_cache : caches_.at(member.call());
    feeds.insert(feeds.end(), cache.begin(), cache.end());
  }
  const std::vector<at::Tensor> fetches =
      part.executor->run_together(feeds, members.size(), random_of(batch), stop);
  batch.tensors.clear();
  auto fetched = fetches.begin();
  for (const pb::BatchMember& member : members) {
    const auto end = fetched + std::ssize(fetches) / members.size();
    batch.tensors.insert(batch.tensors.end(), fetched, end - cache_size);
    if (cache_size > 0) caches_[member.call()].assign(end - cache_size, end);
    fetched = end;
  }
}

}  // namespace tugline
