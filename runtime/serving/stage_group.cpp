#include "runtime/serving/stage_group.h"

#include <ATen/ops/full.h>

#include <future>

#include "runtime/base/error.h"
#include "runtime/collective/job_groups.h"
#include "runtime/kernels/collectives.h"
#include "runtime/transport/identity.h"

namespace tugline {

StageGroup::StageGroup(const std::atomic<bool>& stop) : stop_(stop) {}
StageGroup::~StageGroup() = default;

void StageGroup::join(const pb::Connect& plan, std::unique_ptr<Communicator> group) {
  plan_ = plan;
  group_ = std::move(group);
}

std::optional<pb::Failure> StageGroup::run(int ring_id, const std::function<void()>& work) {
  CollectiveScope current(group_.get());
  std::optional<pb::Failure> failure;
  is_busy_ = group_ != nullptr;
  try {
    work();
    // On a GPU, a collective that has failed shows only here.
    if (group_) group_->wait();
  } catch (const std::exception& error) {
    failure = to_failure(error);
  }
  const bool is_in_step =
      !failure || !group_ ||
      (current.begun == current.ended && !stop_ && have_all_failed_after(current.ended));
  is_busy_ = false;
  if (is_in_step) return failure;
  if (current.loss) throw Error(*current.loss);
  // A collective that has failed may be the effect of another rank's failure, which says more.
  const std::chrono::seconds extra_wait(current.begun == current.ended ? 0 : 1);
  wait_for_root_cause(stop_, loss_detection_timeout(plan_) + extra_wait);
  throw Error(node_failure(
      plan_.rank(), plan_.nodes(plan_.rank()),
      cat("is out of step with the others of ring ", ring_id, ": ", failure->message())));
}

/// The ranks compare counts by sends and receives, which fail if a peer is still in a collective.
bool StageGroup::have_all_failed_after(int64_t collectives) {
  std::future<bool> agreed = std::async(std::launch::async, [&] {
    const at::Tensor own = at::full({1}, collectives, at::kLong);
    const at::Tensor theirs = own.clone();
    bool are_equal = true;
    for (int peer = 0; peer < group_->size(); ++peer) {
      if (peer < group_->rank()) group_->send(own, peer);
      if (peer != group_->rank()) group_->receive(theirs, peer);
      if (peer > group_->rank()) group_->send(own, peer);
      are_equal &= theirs.equal(own);
    }
    return are_equal;
  });
  const auto timeout =
      std::min<std::chrono::duration<double>>(loss_detection_timeout(plan_), std::chrono::hours(1));
  if (agreed.wait_for(timeout) == std::future_status::timeout) group_->interrupt();
  try {
    return agreed.get();
  } catch (const std::exception&) {
    return false;
  }
}

void StageGroup::interrupt() {
  if (is_busy_) group_->interrupt();
}

}  // namespace tugline
