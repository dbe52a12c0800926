#include "runtime/rank/gpu_rank.h"

#include "runtime/base/error.h"
#include "runtime/rank/gpu_sequencer.h"
#include "runtime/transport/identity.h"

namespace tugline {

std::optional<int> gpu_in(const pb::Connect& plan) {
  if (!plan.has_gpu()) return std::nullopt;
  try {
    const int index = plan.gpu_wraps() ? plan.gpu() % require_gpu(0).count() : plan.gpu();
    require_gpu(index);
    return index;
  } catch (const Error& error) {
    throw Error(pb::Failure::CONFIG, "rank ", plan.rank(), " (",
                describe_node(plan.nodes(plan.rank())), "): ", error.what());
  }
}

GpuRank::GpuRank(int gpu, const pb::Connect& plan, const Links& links, JobGroups& groups,
                 CommunicatorRegistry& rings, const std::atomic<bool>& stop)
    : gpu_(gpu),
      plan_(plan),
      stop_(stop),
      overlaps_reduction_(plan.replicas() > 1 && groups.uses_nccl()) {
  SequencerContext context{plan.rank(),
                           gpu_,
                           links,
                           nullptr,
                           std::bind_front(&GpuRank::reduce, this),
                           std::bind_front(&GpuRank::with_peers, this)};
  if (auto open = groups.world_group_factory()) {
    context.open_group = [this, &rings, open]() -> Communicator& {
      return *groups_.emplace_back(&rings.add(JobGroups::kAll, open()));
    };
  }
  if (plan.replicas() > 1)
    replicas_ = groups_.emplace_back(&rings.add(JobGroups::kReplicas, groups.replicas()));
  sequencer_ = make_sequencer(std::move(context));
}

void GpuRank::plan_reduction(const pb::RankProgram& program, State& state) {
  buckets_.clear();
  for (const pb::Bucket& planned : program.reduction().buckets())
    buckets_.emplace_back(planned, program, state);
  countdown_.plan(buckets_);
}

void GpuRank::has_used(const at::Tensor* gradient) {
  if (!countdown_.has_used(gradient) || sequencer_->has_transfers_before_reduction()) return;
  gpu_.order(gpu_.compute_stream(), gpu_.transfer_stream());
  const c10::StreamGuard beside_the_kernels(gpu_.transfer_stream());
  with_peers([&] {
    for (; reduced_ < countdown_.complete() && buckets_[reduced_].is_a_dense_sum(); ++reduced_)
      buckets_[reduced_].reduce(*replicas_, staging_);
  });
}

void GpuRank::reduce(bool has_failed) {
  with_peers([&] {
    for (const Bucket& bucket : std::span(buckets_).subspan(std::exchange(reduced_, 0))) {
      has_failed ? bucket.reduce_dummy_data(*replicas_)
                 : static_cast<void>(bucket.reduce(*replicas_, staging_));
    }
  });
}

void GpuRank::synchronize() const {
  try {
    gpu_.wait(stop_);
  } catch (const c10::Error& error) {
    throw Error(node_failure(
        plan_.rank(), plan_.nodes(plan_.rank()),
        cat("has lost its GPU to a kernel that failed; CUDA_LAUNCH_BLOCKING=1 names the op: ",
            brief_message(error))));
  }
  with_peers([&] { std::ranges::for_each(groups_, &Communicator::wait); });
}

void GpuRank::with_peers(const std::function<void()>& work) const {
  try {
    work();
  } catch (const std::exception& error) {
    wait_for_root_cause(stop_, loss_detection_timeout(plan_));
    throw Error(node_failure(plan_.rank(), plan_.nodes(plan_.rank()),
                             cat("cannot exchange tensors with the other GPUs, though all nodes "
                                 "answer: ",
                                 brief_message(error))));
  }
}

}  // namespace tugline
