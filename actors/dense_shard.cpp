#include "runtime/ctr/dense_shard.h"

#include "actors/system/service_actor.h"

namespace tugline {
namespace {

struct DenseShardImpl final : ServiceActor<DenseShardActor, DenseShard> {
  using ServiceActor::ServiceActor;

  behavior_type make_behavior() override {
    return {serve(&DenseShard::open), serve(&DenseShard::store), serve(&DenseShard::fetch),
            serve(&DenseShard::push)};
  }
};

}  // namespace

DenseShardActor spawn_dense_shard(caf::actor_system& system) {
  return spawn_detached<DenseShardImpl>(system, "tugline-dense", std::make_unique<DenseShard>());
}

}  // namespace tugline
