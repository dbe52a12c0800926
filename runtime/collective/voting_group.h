#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "messages/cluster.pb.h"
#include "runtime/collective/communicator.h"

namespace tugline {

/// A tensor-parallel group whose steps may fail on any rank. The compute thread uses it.
///
/// A collective cannot be cancelled, and a rank that has failed cannot make the rest with dummy
/// data, because their sizes depend on ops that it never ran. So before each collective the hosts
/// exchange votes, and it is made only if all are about to make it. A rank leaves a failed run by a
/// last vote, which never waits. On GPUs, votes do not wait for the device.
class VotingGroup final : public Communicator {
 public:
  using Launcher = std::function<void(const std::function<void()>&)>;

  /// If `data` is NCCL's, `on_host` has the same ranks for the votes. `launch`, unless it is null,
  /// makes each call of `data`. `data` and `stop` must outlive this object.
  VotingGroup(Communicator& data, std::unique_ptr<Communicator> on_host, Launcher launch,
              pb::Connect plan, const std::atomic<bool>& stop);

  /// Every rank must call this for a run that has failed, whether or not it began there. Calls for
  /// the same attempt count once. It neither waits nor throws.
  void leave(uint64_t attempt);
  /// Call before a run's first collective.
  void begin(uint64_t attempt) { attempt_ = attempt; }
  /// Whether a collective of that run has thrown because another rank had left.
  bool was_left_in(uint64_t attempt) const { return attempt != 0 && left_by_peer_ == attempt; }

  int rank() const override { return data_.rank(); }
  int size() const override { return data_.size(); }
  void all_reduce(const at::Tensor& tensor) override;
  at::Tensor all_gather(const at::Tensor& tensor) override;
  at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                        std::vector<int64_t> rows_from) override;
  void broadcast(const at::Tensor& tensor, int root) override;
  /// These two involve only a pair of ranks, and so have no vote.
  void send(const at::Tensor& tensor, int peer) override { data_.send(tensor, peer); }
  void receive(const at::Tensor& tensor, int peer) override { data_.receive(tensor, peer); }
  void wait() override;
  /// It does nothing before the first run.
  void interrupt() override;

 private:
  void make(size_t bytes, const std::function<void()>& collective);
  /// Throws unless all ranks are about to exchange that many bytes.
  void agree(size_t bytes);
  void cast(int64_t vote);
  /// Takes the next of the votes that have not been read since this rank cast its own.
  int64_t take_vote();
  /// Does work that fails if a peer is lost, and then reports the loss and not its symptom.
  void with_peers(const std::function<void()>& work) const;

  Communicator& data_;
  std::unique_ptr<Communicator> on_host_;
  Communicator& votes_;
  Launcher launch_;
  pb::Connect plan_;
  const std::atomic<bool>& stop_;
  at::Tensor ballot_;
  std::vector<int> unread_;
  std::atomic<uint64_t> attempt_ = 0;
  uint64_t left_ = 0;
  uint64_t left_by_peer_ = 0;
};

}  // namespace tugline
