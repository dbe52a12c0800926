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
    return {
        [this](const pb::TakeSnapshot& take, const BundlePtr&) {
          return reply<pb::TakeSnapshot>(take.state(), true, [this, take](const auto& live) {
            service->take(take.state(), live);
            return Reply<pb::Done>();
          });
        },
        [this](const pb::ReadSnapshot& read, const BundlePtr&) {
          return reply<pb::ReadSnapshot>(in_place(read.state()), read.is_live(),
                                         std::bind_front(SnapshotStore::read, read));
        },
        [this](const pb::WriteSnapshot& write, const BundlePtr&) {
          return reply<pb::WriteSnapshot>(in_place(SnapshotStore::names_in(write)), write.is_live(),
                                          std::bind_front(SnapshotStore::write, write));
        },
        serve(&SnapshotStore::inspect),
    };
  }

 private:
  /// A GPU's tensors then come to the host one at a time.
  static pb::StateNames in_place(pb::StateNames names) {
    names.set_shared(true);
    return names;
  }

  /// Replies with what `use` makes of that state, either the carrier's or the snapshot's.
  template <class Request, class Use>
  PromiseOf<Request> reply(const pb::StateNames& names, bool is_live, const Use& use) {
    auto promise = make_response_promise<PromiseOf<Request>>();
    auto deliver = [this, promise, names, use](const BundlePtr& live) mutable {
      try {
        Reply<ReplyOf<Request>> result = use(*(live ? live : service->copies_of(names)));
        promise.deliver(std::move(result.message), std::move(result.tensors));
      } catch (const std::exception& error) {
        promise.deliver(to_caf_error(error));
      }
    };
    if (!is_live) {
      deliver(nullptr);
      return promise;
    }
    // With `await`, later requests stay in the mailbox until this one is done.
    request(source_, caf::infinite, names).await(deliver, [promise](caf::error& error) mutable {
      promise.deliver(std::move(error));
    });
    return promise;
  }

  StateSource source_;
};

}  // namespace

SnapshotStoreActor spawn_snapshot_store(caf::actor_system& system, StateSource source) {
  return spawn_detached<SnapshotStoreImpl>(system, std::move(source));
}

}  // namespace tugline
