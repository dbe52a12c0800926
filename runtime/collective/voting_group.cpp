#include "runtime/collective/voting_group.h"

#include <ATen/ops/empty.h>

#include "runtime/base/error.h"
#include "runtime/collective/job_groups.h"
#include "runtime/transport/identity.h"

namespace tugline {
namespace {

/// Any other vote is the size of a collective.
constexpr int64_t kLeaves = -1;

}  // namespace

VotingGroup::VotingGroup(Communicator& data, std::unique_ptr<Communicator> on_host, Launcher launch,
                         pb::Connect plan, const std::atomic<bool>& stop)
    : data_(data),
      on_host_(std::move(on_host)),
      votes_(on_host_ ? *on_host_ : data),
      launch_(std::move(launch)),
      plan_(std::move(plan)),
      stop_(stop),
      ballot_(at::empty({1}, at::kLong)) {}

void VotingGroup::with_peers(const std::function<void()>& work) const {
  try {
    work();
  } catch (const std::exception& error) {
    wait_for_root_cause(stop_, loss_detection_timeout(plan_));
    throw Error(
        node_failure(plan_.rank(), plan_.nodes(plan_.rank()),
                     cat("cannot reach its tensor-parallel group, though all nodes answer: ",
                         brief_message(error))));
  }
}

void VotingGroup::cast(int64_t vote) {
  // These are of an earlier run. All ranks have answered its abort, so none is waited for.
  while (!unread_.empty()) take_vote();
  *ballot_.mutable_data_ptr<int64_t>() = vote;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    votes_.send(ballot_, peer);
    unread_.push_back(peer);
  }
}

int64_t VotingGroup::take_vote() {
  const int peer = unread_.back();
  unread_.pop_back();
  votes_.receive(ballot_, peer);
  return *ballot_.const_data_ptr<int64_t>();
}

void VotingGroup::agree(size_t bytes) {
  const auto own = static_cast<int64_t>(bytes);
  int64_t other = own;
  with_peers([&] {
    cast(own);
    while (!unread_.empty() && other != kLeaves) {
      if (const int64_t vote = take_vote(); vote != own) other = vote;
    }
  });
  if (other == own) return;
  if (other == kLeaves) {
    // This rank's vote counts as its last.
    left_ = left_by_peer_ = attempt_;
    throw Error(pb::Failure::CANCELLED, "another rank of the tensor-parallel group has failed");
  }
  throw Error(pb::Failure::OP, "this rank has ", own, " bytes for it, and another of its ",
              "tensor-parallel group ", other, "; code that runs as Python must give all of them ",
              "the same results");
}

void VotingGroup::leave(uint64_t attempt) {
  if (std::exchange(left_, attempt) == attempt) return;
  try {
    cast(kLeaves);
  } catch (const std::exception&) {
    // A peer is lost, which ends the job. The channels are shut, so no other peer waits for this.
    unread_.clear();
  }
}

void VotingGroup::make(size_t bytes, const std::function<void()>& collective) {
  agree(bytes);
  with_peers([&] { launch_ ? launch_(collective) : collective(); });
}

void VotingGroup::all_reduce(const at::Tensor& tensor) {
  make(tensor.nbytes(), [&] { data_.all_reduce(tensor); });
}

at::Tensor VotingGroup::all_gather(const at::Tensor& tensor) {
  at::Tensor all;
  make(tensor.nbytes(), [&] { all = data_.all_gather(tensor); });
  return all;
}

at::Tensor VotingGroup::all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                                   std::vector<int64_t> rows_from) {
  at::Tensor rows;
  make(0, [&] { rows = data_.all_to_all(tensor, rows_to, rows_from); });
  return rows;
}

void VotingGroup::broadcast(const at::Tensor& tensor, int root) {
  make(tensor.nbytes(), [&] { data_.broadcast(tensor, root); });
}

void VotingGroup::wait() {
  with_peers([&] { data_.wait(); });
}

void VotingGroup::interrupt() {
  if (attempt_ == 0) return;
  votes_.interrupt();
  data_.interrupt();
}

}  // namespace tugline
