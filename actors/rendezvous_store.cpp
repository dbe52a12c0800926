#include <map>
#include <string>

#include "actors/system/service_actor.h"

namespace tugline {
namespace {

/// A key-value store whose reads wait for their key. It never blocks, so it needs no thread.
class RendezvousStoreImpl final : public RendezvousStoreActor::base {
 public:
  explicit RendezvousStoreImpl(caf::actor_config& config) : RendezvousStoreActor::base(config) {}

  behavior_type make_behavior() override {
    return {
        [this](const pb::RendezvousSet& request, const BundlePtr&) -> ResultOf<pb::RendezvousSet> {
          values_[request.key()].set_value(request.value());
          reply_to_readers(request.key());
          return {pb::Done(), BundlePtr()};
        },
        [this](const pb::RendezvousGet& request, const BundlePtr&) {
          auto promise = make_response_promise<PromiseOf<pb::RendezvousGet>>();
          readers_.emplace(request.key(), promise);
          if (values_.contains(request.key())) reply_to_readers(request.key());
          return promise;
        },
    };
  }

  void on_exit() override { readers_.clear(); }

 private:
  void reply_to_readers(const std::string& key) {
    while (auto reader = readers_.extract(key)) reader.mapped().deliver(values_[key], BundlePtr());
  }

  std::map<std::string, pb::RendezvousValue> values_;
  std::multimap<std::string, PromiseOf<pb::RendezvousGet>> readers_;
};

}  // namespace

RendezvousStoreActor spawn_rendezvous_store(caf::actor_system& system) {
  return system.spawn<RendezvousStoreImpl>();
}

}  // namespace tugline
