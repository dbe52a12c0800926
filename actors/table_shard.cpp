#include "runtime/sparse/table_shard.h"

#include "actors/system/service_actor.h"

namespace tugline {
namespace {

struct TableShardImpl final : ServiceActor<TableShardActor, TableShard> {
  using ServiceActor::ServiceActor;

  behavior_type make_behavior() override {
    return {serve(&TableShard::open), serve(&TableShard::pull),       serve(&TableShard::push),
            serve(&TableShard::put),  serve(&TableShard::dump),       serve(&TableShard::shrink),
            serve(&TableShard::size), serve(&TableShard::mark_saved), serve(&TableShard::close)};
  }
};

}  // namespace

TableShardActor spawn_table_shard(caf::actor_system& system, const TableShardActor& inherited) {
  auto shard = std::make_unique<TableShard>();
  // The inherited actor has no thread in this process, so its state is free to take.
  if (inherited) shard.swap(static_cast<TableShardImpl&>(*inherited).service);
  return spawn_detached<TableShardImpl>(system, "tugline-table", std::move(shard));
}

}  // namespace tugline
