#pragma once

#include <memory>
#include <stop_token>

#include "runtime/rpc/router.h"
#include "runtime/transport/channel.h"

namespace tugline {

struct PrefetchedPass;

/// A click-through worker, which runs the dense model on its part of each global batch, on one
/// device. Its actor owns it, and ctr.proto describes the requests.
class CtrWorker {
 public:
  virtual ~CtrWorker() = default;

  /// Joins the group of all workers, and so may wait for them.
  virtual pb::WorkerInfo open(const pb::OpenWorker& request) = 0;
  virtual pb::Done store(const pb::StoreState& request, const BundlePtr& tensors) = 0;
  virtual Reply<pb::StateTensors> fetch(const pb::FetchState& request) = 0;
  /// Pulls the pass's rows from the table, runs its steps, and writes the rows back if it trains.
  virtual Reply<pb::PassOutputs> run_pass(const pb::RunPass& request, const BundlePtr& pass) = 0;
  virtual void add_prefetched(std::shared_ptr<PrefetchedPass> pass) = 0;
};

/// `rpc` must outlive the worker. Once `interrupt` is set, the worker's collectives throw.
std::unique_ptr<CtrWorker> make_ctr_worker(RpcRouter& rpc, CollectiveTransport transport,
                                           std::stop_token interrupt);

}  // namespace tugline
