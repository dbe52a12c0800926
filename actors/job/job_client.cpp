#include "actors/job/job_client.h"

#include <thread>

#include "actors/job/heartbeat_client.h"
#include "runtime/base/descriptor_limit.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/transport/identity.h"
#include "runtime/transport/secret.h"

namespace tugline {
namespace {

// A launcher's nodes are often up a moment before rank 0 is, which is not worth a message.
constexpr std::chrono::seconds kQuietWait{5};

struct Dialled {
  HandshakeOptions handshake;
  Connection connection;
};

Dialled dial_with_retries(const JobOptions& options) {
  const Address address = Address::parse(options.address);
  const auto began = std::chrono::steady_clock::now();
  for (bool has_announced = options.ranks_are_callers;;) {
    try {
      const std::string ip = address.resolve().front().address().to_string();
      HandshakeOptions handshake{options.ranks_are_callers ? shared_secret() : secret_for(ip),
                                 options.tls};
      Connection connection = dial(address, handshake);
      handshake.tls = connection.tunnel != nullptr;
      return {std::move(handshake), std::move(connection)};
    } catch (const Unreachable& error) {
      const auto waited = std::chrono::steady_clock::now() - began;
      if (waited > options.join_timeout) {
        throw Error(pb::Failure::NODE, "rank 0 did not listen at ", options.address, " within ",
                    options.join_timeout.count(), " s: ", error.what());
      }
      if (waited > kQuietWait && !std::exchange(has_announced, true)) {
        log::announce(cat("waiting for rank 0 at ", options.address, ": ", error.what()));
      }
    } catch (const Error& error) {
      throw Error(error.failure().kind(), "cannot join ", options.address, ": ", error.what());
    }
    if (options.check_interrupt) options.check_interrupt();
    std::this_thread::sleep_for(kInterruptInterval);
  }
}

}  // namespace

class JobClient::Impl {
 public:
  Impl(const JoinOptions& join, JobOptions options, Dialled dialled)
      : options_(std::move(options)),
        connection_(std::move(dialled.connection)),
        context_(system_, system_.join(std::move(connection_.socket)),
                 std::move(dialled.handshake)),
        node_(advertise(join)),
        heartbeat_(context_, node_, options_.address, join.is_child, options_.timeout) {}

  bool serve() {
    const std::optional<pb::Failure> failure = heartbeat_.await_end();
    if (failure && !heartbeat_.job_restarts()) throw Error(*failure);
    if (failure) log::announce(cat(failure->message(), "; waiting for the job to restart"));
    return failure.has_value();
  }

  void with_state(const std::function<void(RankState&)>& work) { context_.with_state(work); }
  RpcRouter& rpc() { return context_.services.rpc(); }

  void await_end() const {
    while (!heartbeat_.has_ended_within(kInterruptInterval)) {
      if (options_.check_interrupt) options_.check_interrupt();
    }
  }

  std::pair<pb::CallResult, BundlePtr> call(pb::Request request, BundlePtr feeds) {
    if (feeds) with_state([&](RankState&) { context_.staged_feeds = std::move(feeds); });
    request.set_rank(node_.rank());
    caf::anon_send(context_.coordinator, std::move(request));
    while (true) {
      if (auto result = context_.call_result.take(kInterruptInterval)) {
        // The compute thread sets libtorch's default for the whole process as it sets its own.
        set_kernel_threads(callers_threads_);
        return std::move(*result);
      }
      check_interrupt();
    }
  }

 private:
  pb::Join advertise(const JoinOptions& join) {
    pb::Join node = this_node(options_.torch_version);
    if (join.rank) node.set_rank(*join.rank);
    if (options_.gpu) node.set_gpu(*options_.gpu);
    if (join.launcher_rank) node.set_launcher_rank(*join.launcher_rank);
    if (join.local_rank) node.set_local_rank(*join.local_rank);
    if (!join.is_child) {
      const bool advertises = !join.advertise.empty();
      const Address address =
          advertises ? Address::parse_host(join.advertise) : Address{connection_.own_ip};
      if (advertises) secret_for(address.resolve().front().address().to_string());
      context_.connector.listen(address, connection_.own_ip);
    }
    context_.connector.advertise(node);
    return node;
  }

  void check_interrupt() {
    try {
      if (options_.check_interrupt) options_.check_interrupt();
    } catch (...) {
      pb::CommandResult result;
      *result.mutable_failure() = node_failure(node_.rank(), node_, "was interrupted");
      context_.end(result.failure());
      caf::anon_send(context_.coordinator, std::move(result));
      throw;
    }
  }

  JobOptions options_;
  int callers_threads_ = kernel_threads();
  Connection connection_;
  System system_;
  RankContext context_;
  pb::Join node_;
  HeartbeatClient heartbeat_;
};

JobClient::JobClient(const JoinOptions& join, JobOptions options) {
  if (!join.advertise.empty()) Address::parse_host(join.advertise);
  // It needs a socket to rank 0, perhaps with a TLS tunnel, and a listener for other hosts.
  require_descriptors(RankContext::kDescriptors + kTunnelDescriptors + 2, "a rank that joins");
  Dialled dialled = dial_with_retries(options);
  if (dialled.connection.job_status == JobStatus::kDone) throw Dismissed();
  if (dialled.connection.job_status != JobStatus::kOpen) {
    throw Error(pb::Failure::NODE, "rank 0 (at ", options.address,
                ") has failed; its output says why");
  }
  impl_ = std::make_unique<Impl>(join, std::move(options), std::move(dialled));
  System::release_this_thread();
}

JobClient::~JobClient() {
  // A forked child has none of the job's threads.
  if (!home_.is_current()) static_cast<void>(impl_.release());
}

JobClient::Impl& JobClient::own() const {
  if (!home_.is_current())
    throw Error(pb::Failure::CONFIG, "a forked process cannot use its parent's job");
  return *impl_;
}

bool JobClient::serve() { return own().serve(); }

void JobClient::with_state(const std::function<void(RankState&)>& work) { own().with_state(work); }

void JobClient::await_end() { own().await_end(); }

RpcRouter& JobClient::rpc() { return own().rpc(); }

std::pair<pb::CallResult, BundlePtr> JobClient::call(pb::Request request, BundlePtr feeds) {
  return own().call(std::move(request), std::move(feeds));
}

}  // namespace tugline
