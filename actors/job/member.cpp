#include "actors/job/member.h"

#include <thread>

#include "actors/job/heartbeat_client.h"
#include "runtime/base/descriptor_limit.h"
#include "runtime/exec/kernel_settings.h"
#include "runtime/transport/identity.h"
#include "runtime/transport/secret.h"

namespace tugline {
namespace {

// A launcher's nodes are often up a moment before rank 0 is, and that is no news.
constexpr std::chrono::seconds kQuietWait{5};

struct Entry {
  Terms terms;
  Connection connection;
};

Entry dial_patiently(const JobOptions& options) {
  const Address address = Address::parse(options.address);
  const auto began = std::chrono::steady_clock::now();
  for (bool has_said_so = options.ranks_are_callers;;) {
    try {
      const std::string ip = address.resolve().front().address().to_string();
      Terms terms{options.ranks_are_callers ? shared_secret() : secret_for(ip), options.tls};
      Connection connection = dial(address, terms);
      terms.tls = connection.tunnel != nullptr;
      return {std::move(terms), std::move(connection)};
    } catch (const Unreachable& error) {
      const auto waited = std::chrono::steady_clock::now() - began;
      if (waited > options.patience) {
        throw Error(pb::Failure::NODE, "rank 0 did not listen at ", options.address, " within ",
                    options.patience.count(), " s: ", error.what());
      }
      if (waited > kQuietWait && !std::exchange(has_said_so, true)) {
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

class Member::Impl {
 public:
  Impl(const Application& application, JobOptions options, Entry entry)
      : options_(std::move(options)),
        connection_(std::move(entry.connection)),
        context_(system_, system_.join(std::move(connection_.socket)), std::move(entry.terms)),
        node_(introduce(application)),
        heartbeat_(context_, node_, options_.address, application.is_child, options_.timeout) {}

  bool serve() {
    const std::optional<pb::Failure> failure = heartbeat_.await_end();
    if (failure && !heartbeat_.is_recalled()) throw Error(*failure);
    if (failure) log::announce(cat(failure->message(), "; waiting for the job to restart"));
    return failure.has_value();
  }

  void visit(const std::function<void(Worker&)>& work) { context_.visit(work); }
  Post& post_office() { return context_.post; }

  std::pair<pb::CallResult, BundlePtr> ask(pb::Request request, BundlePtr feeds) {
    if (feeds) visit([&](Worker&) { context_.staged_feeds = std::move(feeds); });
    request.set_rank(node_.rank());
    caf::anon_send(context_.coordinator, std::move(request));
    while (true) {
      if (auto answer = context_.inbox.take(kInterruptInterval)) {
        // The compute thread sets libtorch's default for the whole process as it sets its own.
        set_kernel_threads(callers_threads_);
        return std::move(*answer);
      }
      check_interrupt();
    }
  }

 private:
  pb::Join introduce(const Application& application) {
    pb::Join node = this_node(options_.torch_version);
    if (application.rank) node.set_rank(*application.rank);
    if (options_.gpu) node.set_gpu(*options_.gpu);
    if (application.launcher_rank) node.set_launcher_rank(*application.launcher_rank);
    if (application.local_rank) node.set_local_rank(*application.local_rank);
    if (!application.is_child) {
      const bool advertises = !application.advertise.empty();
      const Address address =
          advertises ? Address::parse_host(application.advertise) : Address{connection_.own_ip};
      if (advertises) secret_for(address.resolve().front().address().to_string());
      context_.connector.listen(address, connection_.own_ip);
    }
    context_.connector.introduce(node);
    return node;
  }

  void check_interrupt() {
    try {
      if (options_.check_interrupt) options_.check_interrupt();
    } catch (...) {
      pb::CommandResult command_result;
      *command_result.mutable_failure() = node_failure(node_.rank(), node_, "was interrupted");
      context_.end(command_result.failure());
      caf::anon_send(context_.coordinator, std::move(command_result));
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

Member::Member(const Application& application, JobOptions options) {
  if (!application.advertise.empty()) Address::parse_host(application.advertise);
  // Its socket to rank 0, which may ask for a tunnel, and a listener for other hosts.
  require_descriptors(RankContext::kDescriptors + kTunnelDescriptors + 2, "a rank that joins");
  Entry entry = dial_patiently(options);
  if (entry.connection.standing == Standing::kDone) throw Dismissed();
  if (entry.connection.standing != Standing::kOpen) {
    throw Error(pb::Failure::NODE, "rank 0 (at ", options.address,
                ") has failed; its output says why");
  }
  impl_ = std::make_unique<Impl>(application, std::move(options), std::move(entry));
  System::release_this_thread();
}

Member::~Member() {
  // A forked child has none of the job's threads.
  if (!home_.is_current()) static_cast<void>(impl_.release());
}

Member::Impl& Member::own() const {
  if (!home_.is_current())
    throw Error(pb::Failure::CONFIG, "a forked process cannot use its parent's job");
  return *impl_;
}

bool Member::serve() { return own().serve(); }

void Member::visit(const std::function<void(Worker&)>& work) { own().visit(work); }

Post& Member::post_office() { return own().post_office(); }

std::pair<pb::CallResult, BundlePtr> Member::ask(pb::Request request, BundlePtr feeds) {
  return own().ask(std::move(request), std::move(feeds));
}

}  // namespace tugline
