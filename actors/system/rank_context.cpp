#include "actors/system/rank_context.h"

#include "runtime/base/text.h"

namespace tugline {

RankContext::RankContext(System& system, RemoteCoordinator coordinator, HandshakeOptions handshake)
    : system(system),
      coordinator(std::move(coordinator)),
      connector(std::move(handshake)),
      services(system.actors(),
               [this](int32_t to, pb::Envelope envelope, BundlePtr tensors) {
                 caf::anon_send(bus, to, std::move(envelope), std::move(tensors));
               }),
      loop(system.actors()) {
  bus = spawn_message_bus(*this);
  carrier = spawn_carrier(*this);
}

RankContext::~RankContext() {
  stopping = true;
  group.interrupt();
  rings.interrupt();
  services.stop();
  services.join();
  system.stop(bus.address());
  system.stop(carrier.address());
}

void RankContext::with_state(const std::function<void(RankState&)>& work) {
  loop.run_on_thread([&] { work(*state); });
}

void RankContext::end(const pb::Failure& cause) {
  call_result.end(cause);
  services.rpc().close(cause);
  stopping = true;
}

void RankContext::report(std::string_view actor, uint64_t failed_round, pb::Failure failure) {
  log::line(log::Level::kInfo, rank, actor, "failed: ", failure.message());
  // The rank that failed first reports the cause, and this symptom must not overtake it.
  const bool is_symptom = state && state->was_left_by_a_peer() && !failure.fatal();
  if (state) state->halt();
  if (is_symptom) return;
  // Such a failure names the node that is lost.
  if (failure.kind() != pb::Failure::NODE || !failure.fatal()) failure.set_rank(rank);
  if (failure.kind() == pb::Failure::OP || failure.kind() == pb::Failure::INTERNAL) {
    failure.set_message(cat("rank ", rank, ": ", failure.message()));
  }
  pb::CommandResult result;
  result.set_round_id(failed_round);
  result.set_rank(rank);
  *result.mutable_failure() = std::move(failure);
  caf::anon_send(coordinator, std::move(result));
}

}  // namespace tugline
