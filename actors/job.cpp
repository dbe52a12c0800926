#include "actors/job.h"

#include "actors/coordinator.h"
#include "actors/muster.h"
#include "actors/station.h"
#include "runtime/base/descriptor_limit.h"
#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"
#include "runtime/node/kernel_settings.h"
#include "runtime/node/seating.h"
#include "runtime/node/trace_file.h"
#include "runtime/transport/identity.h"

namespace tugline {

class Job::Impl {
 public:
  explicit Impl(JobOptions options)
      : options_(std::move(options)),
        muster_(system_, options_),
        coordinator_(
            spawn_coordinator(system_.actors(), options_, [this](const pb::Failure& cause) {
              if (has_station_) station_->post.close(cause);
            })) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): closing a port and waiting cannot fail.
  ~Impl() {
    muster_.end();
    // The nodes watch the coordinator, and leave with it.
    system_.stop(coordinator_.address());
    station_.reset();
    if (nodes_.empty()) muster_.kill_all();
    muster_.await_exits();
  }

  void start() {
    if (options_.gpu) require_gpu(*options_.gpu);
    station_ = std::make_unique<Station>(system_, coordinator_, muster_.terms());
    has_station_ = true;
    join();
    muster_.begin(coordinator_);
    RoundResult assembled = run_round(Orders());
    if (assembled.failure) give_up(*assembled.failure);
    nodes_ = std::move(assembled.nodes);
    // A cluster's port stays open, so that a node too many is told so.
    if (options_.starts_nodes() || options_.ranks_are_callers) muster_.end();
    connect();
    throw_if_interrupted();
  }

  const std::vector<pb::Join>& nodes() const { return nodes_; }

  std::vector<ParcelPtr> execute(Orders orders) {
    if (fatal_) throw Error(*fatal_);
    if (orders.empty()) return {};
    const bool lingers = orders[0].command.run().lingers();
    const bool is_run = orders[0].command.has_run();
    RoundResult result = run_round(std::move(orders));
    const uint64_t attempt = result.ticket;
    if (lingers && !result.failure) {
      pb::Command finish;
      finish.mutable_finish();
      result = run_round(to_all(finish));
    }
    if (!result.failure) return std::move(result.parcels);
    if (result.failure->fatal()) give_up(*result.failure);

    pb::Command abort;
    abort.mutable_abort()->set_attempt(attempt);
    abort.mutable_abort()->set_of_run(is_run);
    if (const auto unrecovered = run_round(to_all(abort)).failure) {
      // A node's death can show first as another's error, but is the cause.
      if (unrecovered->kind() == pb::Failure::NODE) give_up(*unrecovered);
      result.failure->mutable_message()->append("; ").append(unrecovered->message());
      give_up(*result.failure);
    }
    if (trace_) trace_->forget_lost_tokens();
    throw_if_interrupted();
    throw Error(*result.failure);
  }

  Orders to_all(const pb::Command& command) const {
    Orders orders;
    for (int rank = 0; rank < options_.ranks; ++rank) orders.push_back({rank, command, nullptr});
    return orders;
  }

  void admit(int scope) { caf::anon_send(station_->carrier, AdmitAtom::value, int32_t{scope}); }
  void end_standing_run() { caf::anon_send(station_->carrier, caf::close_atom::value); }

  void throw_if_interrupted() {
    if (interruption_) std::rethrow_exception(std::exchange(interruption_, nullptr));
  }

  bool has_ended() const { return fatal_.has_value(); }

  void post(Orders orders) {
    run_round(std::make_shared<Round>(Round{.orders = std::move(orders), .posts = true}));
  }

  std::vector<pb::Request> gather() {
    if (fatal_) throw Error(*fatal_);
    RoundResult result = run_round(std::make_shared<Round>(Round{.gathers = true}));
    if (result.failure) give_up(*result.failure);
    return std::move(result.requests);
  }

  void visit(const std::function<void(Worker&)>& work) { station_->visit(work); }

  PostOffice& post_office() { return station_->post; }

  void begin_trace(const std::string& path) {
    if (trace_) throw Error(pb::Failure::CONFIG, "a trace is already being written");
    trace_ = std::make_unique<TraceFile>(path, nodes_);
  }

  void end_trace() {
    if (const auto trace = std::move(trace_)) trace->close();
  }

 private:
  void join() {
    pb::Join node = this_node(options_.torch_version);
    node.set_rank(0);
    if (options_.ranks_are_callers && options_.gpu) node.set_gpu(*options_.gpu);
    station_->mesh.introduce(node);
    caf::anon_send(coordinator_, std::move(node),
                   caf::actor_cast<caf::strong_actor_ptr>(station_->carrier));
    caf::anon_send(coordinator_, station_->bus);
  }

  void connect() {
    std::vector<pb::Connect> plans(options_.ranks);
    for (int rank = 0; rank < options_.ranks; ++rank)
      plans[rank] = connect_plan(nodes_, rank, options_.threads);
    match_replicas(plans, options_.replicas);
    try {
      assign_gpus(plans, options_.ranks_are_callers ? std::nullopt : options_.gpu);
    } catch (const Error& error) {
      give_up(error.failure());
    }
    Orders orders = to_all({});
    for (Order& order : orders) {
      pb::Connect& plan = *order.command.mutable_connect();
      plan = std::move(plans[order.rank]);
      plan.set_group_size(options_.group_size);
      plan.set_workers(options_.workers);
      plan.set_timeout_seconds(options_.timeout.count());
    }
    // Rank 0's compute thread sets libtorch's default for the whole process as it sets its own.
    const int callers_threads = kernel_threads();
    execute(std::move(orders));
    set_kernel_threads(callers_threads);
  }

  RoundResult run_round(Orders orders) {
    return run_round(std::make_shared<Round>(
        Round{.orders = std::move(orders), .is_traced = trace_ != nullptr}));
  }

  RoundResult run_round(RoundPtr round) {
    const bool can_be_cancelled = !nodes_.empty() && !round->gathers;
    std::future<RoundResult> result = round->result.get_future();
    caf::anon_send(coordinator_, std::move(round));
    while (result.wait_for(kInterruptInterval) == std::future_status::timeout) {
      check_interrupt(can_be_cancelled);
      if (const auto setback = nodes_.empty() ? muster_.setback() : std::nullopt) give_up(*setback);
    }
    RoundResult ended = result.get();
    if (trace_) trace_->add(ended.traced);
    return ended;
  }

  void check_interrupt(bool can_be_cancelled) {
    try {
      if (options_.check_interrupt) options_.check_interrupt();
    } catch (...) {
      if (std::exchange(interruption_, nullptr) || !can_be_cancelled) {
        kill_nodes(Error(pb::Failure::NODE,
                         can_be_cancelled ? "the nodes were killed by a second interrupt"
                                          : "rank 0 was interrupted while it waited for the others")
                       .failure());
        throw;
      }
      interruption_ = std::current_exception();
      caf::anon_send(coordinator_, pb::Cancel());
    }
  }

  void kill_nodes(pb::Failure cause) {
    cause.set_fatal(true);
    pb::Outcome outcome;
    *outcome.mutable_failure() = cause;
    caf::anon_send(coordinator_, std::move(outcome));
    fatal_ = std::move(cause);
    station_->stopping = true;
    muster_.kill_all();
  }

  [[noreturn]] void give_up(const pb::Failure& failure) {
    pb::Failure cause = muster_.explain(failure, nodes_);
    cause.set_fatal(true);
    kill_nodes(cause);
    throw_if_interrupted();
    throw Error(std::move(cause));
  }

  JobOptions options_;
  System system_;
  Muster muster_;
  std::atomic<bool> has_station_ = false;
  Coordinator coordinator_;
  std::unique_ptr<Station> station_;
  /// Empty until all have joined.
  std::vector<pb::Join> nodes_;
  std::optional<pb::Failure> fatal_;
  std::exception_ptr interruption_;
  std::unique_ptr<TraceFile> trace_;
};

Job::Job(JobOptions options) {
  const int channels =
      options.replicas - 1 + options.group_size - 1 + std::max(options.workers - 1, 0);
  require_descriptors(Station::kDescriptors + Muster::descriptors_for(options) +
                          descriptors_to_link(options.ranks - 1, channels, options.tls),
                      cat("rank 0 of ", options.ranks));
  impl_ = std::make_unique<Impl>(std::move(options));
  impl_->start();
  System::release_this_thread();
}

Job::~Job() { close(); }

void Job::close() {
  // A forked child has none of the job's threads, and the nodes are not its to end.
  if (!home_.is_current()) static_cast<void>(impl_.release());
  impl_.reset();
}

Job::Impl& Job::own() const {
  if (!home_.is_current())
    throw Error(pb::Failure::CONFIG, "a forked process cannot use its parent's job");
  return *impl_;
}

const std::vector<pb::Join>& Job::nodes() const { return impl_->nodes(); }

std::vector<ParcelPtr> Job::execute(Orders orders) { return own().execute(std::move(orders)); }

Orders Job::to_all(const pb::Command& command) const { return own().to_all(command); }

void Job::admit(int scope) { own().admit(scope); }

void Job::end_standing_run() { own().end_standing_run(); }

void Job::throw_first_cause() {
  Orders nothing(1);
  nothing[0].command.mutable_install();
  execute(std::move(nothing));
}

bool Job::has_ended() const { return own().has_ended(); }

void Job::post(Orders orders) { own().post(std::move(orders)); }

std::vector<pb::Request> Job::gather() { return own().gather(); }

void Job::visit(const std::function<void(Worker&)>& work) { own().visit(work); }

Post& Job::post_office() { return own().post_office(); }

void Job::adopt_table_shards(Job& inherited) {
  TUGLINE_CHECK(inherited.impl_ && !inherited.home_.is_current(), "that job is not the parent's");
  own().post_office().adopt(pb::Addressee::TABLE_SHARD, inherited.impl_->post_office());
}

void Job::begin_trace(const std::string& path) { own().begin_trace(path); }

void Job::end_trace() {
  if (impl_ && home_.is_current()) own().end_trace();
}

void Job::throw_if_interrupted() { own().throw_if_interrupted(); }

}  // namespace tugline
