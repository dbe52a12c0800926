#include "actors/job/heartbeat_client.h"

#include "runtime/base/crash_handler.h"
#include "runtime/base/flight_recorder.h"
#include "runtime/rank/membership.h"
#include "runtime/rank/termination.h"

namespace tugline {

HeartbeatClient::HeartbeatClient(RankContext& context, pb::Join node, std::string address,
                                 bool is_child, std::chrono::duration<double> timeout)
    : context_(context),
      node_(std::move(node)),
      address_(std::move(address)),
      is_child_(is_child),
      timeout_(timeout),
      self_(context.system.actors()),
      ended_(std::async(std::launch::async, [this] { return beat(); })) {}

HeartbeatClient::~HeartbeatClient() {
  caf::anon_send(caf::actor_cast<caf::actor>(self_.address()), caf::close_atom::value);
}

pb::Failure HeartbeatClient::coordinator_lost(const std::string& cause) const {
  pb::Failure failure = Error(pb::Failure::NODE, "rank 0 (at ", address_, ") ", cause).failure();
  const std::string host = Address::parse(address_).host;
  failure.set_host(is_loopback(host) ? node_.host() : host);
  failure.set_fatal(true);
  return failure;
}

std::optional<pb::Failure> HeartbeatClient::beat() {
  using Clock = std::chrono::steady_clock;
  const auto carrier = caf::actor_cast<caf::strong_actor_ptr>(context_.carrier);
  self_->monitor(context_.coordinator);
  self_->send(context_.coordinator, node_, carrier);

  // Rank 0 reads the flight recorder of its own children, and learns from the system how they end.
  std::optional<crash_handler::Reporter> messenger;
  if (!is_child_ && crash_handler::is_listening()) {
    messenger.emplace([heartbeat = caf::actor_cast<caf::actor>(self_.address())] {
      caf::anon_send(heartbeat, FlightRecordAtom::value);
    });
  }
  std::optional<int64_t> exit_reported_ns;

  bool is_over = false;
  bool restarts = false;
  std::optional<pb::Failure> failure;
  auto fail = [&](const pb::Failure& cause) {
    context_.end(cause);
    if (!failure) failure = cause;
    // Rank 0 has stopped listening by the time it leaves, so a new dial reaches the next job.
    is_over |= !is_child_ && !job_restarts_;
  };
  int unanswered = 0;
  for (auto next_beat = Clock::now(); !is_over;) {
    if (Clock::now() >= next_beat) {
      next_beat = Clock::now() + kHeartbeatInterval;
      terminate_if_overdue();
      if (!is_child_) {
        self_->send(context_.coordinator, FlightRecordAtom::value, crash_handler::exit_cause(),
                    flight_recorder::dump(), crash_handler::is_listening(), carrier);
      }
      pb::Heartbeat beat;
      beat.set_sent_ns(Tracer::now_ns());
      self_->send(context_.coordinator, std::move(beat), carrier);
      if (is_overdue(++unanswered, timeout_) && !is_child_) {
        fail(coordinator_lost(cat("has been silent for ", timeout_.count(), " s")));
        break;
      }
    }
    self_->receive(
        [&](const pb::Heartbeat& answer) {
          unanswered = 0;
          timeout_ = std::chrono::duration<double>(answer.timeout_seconds());
          context_.tracer.compare_clocks(answer);
          if (exit_reported_ns && answer.sent_ns() >= *exit_reported_ns)
            crash_handler::report_delivered();
        },
        [&](FlightRecordAtom) {
          next_beat = Clock::now();
          exit_reported_ns = Tracer::now_ns();
        },
        [&](const pb::Failure& cause) {
          job_restarts_ = restarts && cause.fatal() && !is_child_ && !is_terminating();
          fail(cause);
        },
        [&](PolicyAtom, bool restarts_on_failure, bool saves_on_sigterm) {
          restarts = restarts_on_failure;
          if (saves_on_sigterm) defer_termination();
        },
        [&](const caf::down_msg& down) {
          const pb::Failure left = coordinator_lost("has left the job");
          down.reason == caf::exit_reason::user_shutdown ? context_.end(left) : fail(left);
          is_over = true;
        },
        [&](caf::close_atom) { is_over = true; }, [](const caf::error& /*bounce*/) {},
        caf::after(std::chrono::ceil<std::chrono::milliseconds>(
            std::max<Clock::duration>(next_beat - Clock::now(), {}))) >>
            [] {});
  }
  return failure;
}

}  // namespace tugline
