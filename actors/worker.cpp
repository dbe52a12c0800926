#include "runtime/ctr/worker.h"

#include "actors/system/service_actor.h"
#include "runtime/ctr/prefetcher.h"

namespace tugline {
namespace {

struct WorkerImpl final : ServiceActor<WorkerActor, CtrWorker> {
  using ServiceActor::ServiceActor;

  behavior_type make_behavior() override {
    return {serve(&CtrWorker::open), serve(&CtrWorker::store), serve(&CtrWorker::fetch),
            serve(&CtrWorker::run_pass),
            [this](PrefetchedPassPtr& pass) { service->add_prefetched(std::move(pass)); }};
  }
};

struct PrefetcherImpl final : ServiceActor<PrefetcherActor, Prefetcher> {
  using ServiceActor::ServiceActor;

  behavior_type make_behavior() override { return {serve(&Prefetcher::prefetch)}; }
};

}  // namespace

WorkerActor spawn_worker(caf::actor_system& system, RpcRouter& rpc, CollectiveTransport transport,
                         std::stop_token interrupt) {
  return spawn_detached<WorkerImpl>(
      system, "tugline-worker", make_ctr_worker(rpc, std::move(transport), std::move(interrupt)));
}

PrefetcherActor spawn_prefetcher(caf::actor_system& system, WorkerActor worker) {
  // The pass is in the worker's mailbox before the trainer gets its reply and sends `RunPass`.
  auto hand_over = [worker = std::move(worker)](PrefetchedPassPtr pass) {
    caf::anon_send(worker, std::move(pass));
  };
  return spawn_detached<PrefetcherImpl>(system, "tugline-upload",
                                        std::make_unique<Prefetcher>(std::move(hand_over)));
}

}  // namespace tugline
