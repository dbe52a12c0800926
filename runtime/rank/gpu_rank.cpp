#include "runtime/rank/gpu_rank.h"

#include <deque>

#include "runtime/base/error.h"
#include "runtime/rank/gpu_sequencer.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

/// Collectives share the stream of the transfers between stages, because NCCL does not promise that
/// two communicators make progress at once. The host never waits.
class TransferStream final : public CollectiveStream {
 public:
  TransferStream(const Gpu& gpu, std::function<void(const std::function<void()>&)> with_peers)
      : gpu_(gpu), with_peers_(std::move(with_peers)) {}

  void enqueue(std::function<void()> work) override {
    gpu_.order(gpu_.compute_stream(), gpu_.transfer_stream());
    const c10::StreamGuard beside_the_kernels(gpu_.transfer_stream());
    with_peers_(work);
    ends_.emplace_back(gpu_.device().type()).record(gpu_.transfer_stream());
  }

  size_t pending() const override { return ends_.size(); }

  void wait(size_t count) override {
    for (; ends_.size() > count; ends_.pop_front()) ends_.front().block(gpu_.compute_stream());
  }

 private:
  const Gpu& gpu_;
  std::function<void(const std::function<void()>&)> with_peers_;
  std::deque<c10::Event> ends_;
};

}  // namespace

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
    : gpu_(gpu), plan_(plan), stop_(stop) {
  auto skip_firings = [this](size_t count) {
    if (buckets_) buckets_->skip_firings(count);
  };
  SequencerContext context{plan.rank(),
                           gpu_,
                           links,
                           nullptr,
                           plan.replicas() > 1 || plan.group_size() > 1,
                           skip_firings,
                           std::bind_front(&GpuRank::with_peers, this)};
  if (auto open = groups.world_group_factory()) {
    context.open_group = [this, &rings, open]() -> Communicator& {
      return *groups_.emplace_back(&rings.add(JobGroups::kAll, open()));
    };
  }
  if (plan.replicas() > 1) {
    buckets_ = std::make_unique<BucketQueue>(
        *groups_.emplace_back(&rings.add(JobGroups::kReplicas, groups.replicas())),
        std::make_unique<TransferStream>(gpu_, context.with_peers), gpu_.device());
  }
  sequencer_ = make_sequencer(std::move(context));
}

void GpuRank::between_transfers(const std::function<void()>& calls) const {
  gpu_.order(gpu_.transfer_stream(), gpu_.compute_stream());
  calls();
  gpu_.order(gpu_.compute_stream(), gpu_.transfer_stream());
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
