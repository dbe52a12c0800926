#include "tests/cpp/actors/stepped_rank.h"

#include <caf/scheduler/test_coordinator.hpp>

#include "actors/system/service_host.h"

namespace tugline {
namespace {

StateSource::behavior_type fake_carrier(StateSource::pointer /*self*/, SteppedRank* rank) {
  return {[rank](const pb::StateNames& names) -> caf::result<BundlePtr> {
    try {
      return rank->read_state(names);
    } catch (const std::exception& error) {
      return to_caf_error(error);
    }
  }};
}

}  // namespace

struct SteppedRank::Impl {
  explicit Impl(RpcRouter::Transmit transmit)
      : system(config.set("scheduler.policy", caf::atom("testing"))),
        host(system, std::move(transmit)) {}

  caf::actor_system_config config;
  caf::actor_system system;
  ServiceHost host;
  StateSource carrier;
};

SteppedRank::SteppedRank(int rank, RpcRouter::Transmit transmit)
    : impl_(std::make_unique<Impl>(std::move(transmit))) {
  impl_->carrier = impl_->system.spawn(fake_carrier, this);
  impl_->host.open(rank, {}, impl_->carrier);
  run();
}

// NOLINTNEXTLINE(bugprone-exception-escape): a test that cannot stop its actors should crash.
SteppedRank::~SteppedRank() {
  impl_->host.stop();
  run();
  impl_->host.join();
  caf::anon_send_exit(impl_->carrier, caf::exit_reason::user_shutdown);
  run();
}

RpcRouter& SteppedRank::rpc() { return impl_->host.rpc(); }

void SteppedRank::set_scheduler(std::shared_ptr<Scheduler> scheduler) {
  impl_->host.set_scheduler(std::move(scheduler));
}

void SteppedRank::adopt_table_shards(const SteppedRank& inherited) {
  impl_->host.adopt_table_shards(inherited.impl_->host);
}

bool SteppedRank::step() {
  return static_cast<caf::scheduler::test_coordinator&>(impl_->system.scheduler()).try_run_once();
}

void SteppedRank::run() {
  while (step()) {
  }
}

}  // namespace tugline
