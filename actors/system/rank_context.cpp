#include "actors/system/rank_context.h"

#include "runtime/base/text.h"
#include "runtime/rank/snapshot.h"

namespace tugline {

RankContext::RankContext(System& system, RemoteCoordinator coordinator, Terms terms)
    : system(system),
      coordinator(std::move(coordinator)),
      connector(std::move(terms)),
      loop(system.actors()) {
  bus = spawn_message_bus(*this);
  carrier = spawn_carrier(*this);
  post.employ(pb::Addressee::SNAPSHOT_KEEPER, [this] {
    return make_snapshot_keeper([this](const pb::StateNames& names) {
      BundlePtr live;
      visit([&](const Worker& own) { live = own.fetch(names); });
      return live;
    });
  });
}

RankContext::~RankContext() {
  stopping = true;
  group.interrupt();
  rings.interrupt();
  post.dismiss_residents();
  system.stop(bus.address());
  system.stop(carrier.address());
}

void RankContext::visit(const std::function<void(Worker&)>& work) {
  loop.run_there([&] { work(*worker); });
}

void RankContext::end(const pb::Failure& cause) {
  inbox.end(cause);
  post.close(cause);
  stopping = true;
}

void RankContext::report(std::string_view actor, uint64_t failed_ticket, pb::Failure failure) {
  log::line(log::Level::kInfo, rank, actor, "failed: ", failure.message());
  if (worker) worker->halt();
  // Such a failure names the node that is lost.
  if (failure.kind() != pb::Failure::NODE || !failure.fatal()) failure.set_rank(rank);
  if (failure.kind() == pb::Failure::OP || failure.kind() == pb::Failure::INTERNAL) {
    failure.set_message(cat("rank ", rank, ": ", failure.message()));
  }
  pb::CommandResult command_result;
  command_result.set_ticket(failed_ticket);
  command_result.set_rank(rank);
  *command_result.mutable_failure() = std::move(failure);
  caf::anon_send(coordinator, std::move(command_result));
}

}  // namespace tugline
