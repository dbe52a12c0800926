#include "actors/station.h"

#include "runtime/base/text.h"
#include "runtime/checkpoint/snapshot.h"

namespace tugline {

Station::Station(System& system, RemoteCoordinator coordinator, Terms terms)
    : system(system),
      coordinator(std::move(coordinator)),
      mesh(std::move(terms)),
      loop(system.actors()) {
  bus = spawn_message_bus(*this);
  carrier = spawn_carrier(*this);
  post.employ(pb::Addressee::SNAPSHOT_KEEPER, [this] {
    return make_snapshot_keeper([this](const pb::StateNames& names) {
      ParcelPtr live;
      visit([&](const Worker& own) { live = own.fetch(names); });
      return live;
    });
  });
}

Station::~Station() {
  stopping = true;
  group.interrupt();
  rings.interrupt();
  post.dismiss_residents();
  system.stop(bus.address());
  system.stop(carrier.address());
}

void Station::visit(const std::function<void(Worker&)>& work) {
  loop.run_there([&] { work(*worker); });
}

void Station::end(const pb::Failure& cause) {
  inbox.end(cause);
  post.close(cause);
  stopping = true;
}

void Station::report(std::string_view actor, uint64_t failed_ticket, pb::Failure failure) {
  log::line(log::Level::kInfo, rank, actor, "failed: ", failure.message());
  if (worker) worker->halt();
  // Such a failure names the node that is lost.
  if (failure.kind() != pb::Failure::NODE || !failure.fatal()) failure.set_rank(rank);
  if (failure.kind() == pb::Failure::OP || failure.kind() == pb::Failure::INTERNAL) {
    failure.set_message(cat("rank ", rank, ": ", failure.message()));
  }
  pb::Outcome outcome;
  outcome.set_ticket(failed_ticket);
  outcome.set_rank(rank);
  *outcome.mutable_failure() = std::move(failure);
  caf::anon_send(coordinator, std::move(outcome));
}

}  // namespace tugline
