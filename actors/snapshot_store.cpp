#include "runtime/rank/snapshot_store.h"

#include "actors/system/service_actor.h"

namespace tugline {
namespace {

class SnapshotStoreImpl final : public ServiceActor<SnapshotStoreActor, SnapshotStore> {
 public:
  SnapshotStoreImpl(caf::actor_config& config, StateSource source)
      : ServiceActor(config, "tugline-save", std::make_unique<SnapshotStore>()),
        source_(std::move(source)) {}

  behavior_type make_behavior() override {
    return {[this](const pb::TakeSnapshot& take, const BundlePtr&) { return copy(take.state()); },
            serve(&SnapshotStore::read)};
  }

 private:
  /// With `await`, later requests stay in the mailbox until the copy is made.
  PromiseOf<pb::TakeSnapshot> copy(const pb::StateNames& names) {
    auto promise = make_response_promise<PromiseOf<pb::TakeSnapshot>>();
    request(source_, caf::infinite, names)
        .await(
            [this, promise, names](const BundlePtr& live) mutable {
              try {
                service->take(names, *live);
                promise.deliver(pb::Done(), BundlePtr());
              } catch (const std::exception& error) {
                promise.deliver(to_caf_error(error));
              }
            },
            [promise](caf::error& error) mutable { promise.deliver(std::move(error)); });
    return promise;
  }

  StateSource source_;
};

}  // namespace

SnapshotStoreActor spawn_snapshot_store(caf::actor_system& system, StateSource source) {
  return spawn_detached<SnapshotStoreImpl>(system, std::move(source));
}

}  // namespace tugline
