#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "messages/cluster.pb.h"

namespace tugline {

class Communicator;

/// A rank's end of its stage's tensor-parallel group, which may have only that rank.
class StageGroup {
 public:
  explicit StageGroup(const std::atomic<bool>& stop);
  StageGroup(const StageGroup&) = delete;
  StageGroup& operator=(const StageGroup&) = delete;
  ~StageGroup();

  void join(const pb::Connect& plan, std::unique_ptr<Communicator> group);

  /// It is null if the rank is alone.
  Communicator* communicator() const { return group_.get(); }

  bool is_of_first_stage(int rank) const { return rank < std::max(plan_.group_size(), 1); }

  /// Does `work`, whose collective ops then use the group. If that fails on all ranks alike, as for
  /// bad input, it returns the failure. Otherwise they are out of step, and it throws a fatal one.
  std::optional<pb::Failure> run(int ring_id, const std::function<void()>& work);

  /// From any thread, once `stop` is set: ends a collective that waits.
  void interrupt();

 private:
  bool have_all_failed_after(int64_t collectives);

  const std::atomic<bool>& stop_;
  pb::Connect plan_;
  std::unique_ptr<Communicator> group_;
  std::atomic<bool> is_busy_ = false;
};

}  // namespace tugline
