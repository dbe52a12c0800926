#pragma once

#include <functional>
#include <memory>

#include "runtime/rpc/router.h"

namespace tugline {

class Scheduler;

/// A rank's router and service actors on CAF's test scheduler. The actors have no threads, and
/// handle a message only when the test steps them. This header hides CAF from tests that use torch.
class SteppedRank {
 public:
  SteppedRank(int rank, RpcRouter::Transmit transmit);
  ~SteppedRank();

  RpcRouter& rpc();
  void set_scheduler(std::shared_ptr<Scheduler> scheduler);
  void adopt_table_shards(const SteppedRank& inherited);

  /// Has one actor handle one message. Returns false if every mailbox is empty.
  bool step();
  /// Steps until every mailbox is empty.
  void run();

  /// The actor that stands in for the rank's carrier replies with what this returns or throws.
  std::function<BundlePtr(const pb::StateNames&)> read_state;

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tugline
