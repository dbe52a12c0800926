#include "actors/system/system.h"

#include <pthread.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <caf/detail/thread_safe_actor_clock.hpp>
#include <caf/io/all.hpp>

#include <future>
#include <set>
#include <thread>

#include "runtime/base/error.h"
#include "runtime/transport/handshake.h"

namespace tugline {
namespace {

namespace asio = boost::asio;

/// Replaces CAF's work stealing, whose idle workers poll and burn a good part of a core.
class AsioScheduler final : public caf::scheduler::abstract_coordinator {
 public:
  using abstract_coordinator::abstract_coordinator;

  asio::io_context& io() { return io_; }

  caf::actor_clock& clock() noexcept override { return clock_; }

  void enqueue(caf::resumable* actor) override {
    asio::post(io_, [this, actor] {
      const auto result = actor->resume(system_.dummy_execution_unit(), max_throughput_);
      result == caf::resumable::resume_later ? enqueue(actor) : intrusive_ptr_release(actor);
    });
  }

  void start() override {
    control_thread_ = std::thread([this] { io_.run(); });
    clock_thread_ = std::thread([this] { clock_.run_dispatch_loop(); });
    pthread_setname_np(control_thread_.native_handle(), "tugline-control");
    pthread_setname_np(clock_thread_.native_handle(), "tugline-clock");
    abstract_coordinator::start();
  }

  void stop() override {
    stop_actors();
    clock_.cancel_dispatch_loop();
    clock_thread_.join();
    keep_running_.reset();
    control_thread_.join();
  }

 private:
  asio::io_context io_{1};
  asio::executor_work_guard<asio::io_context::executor_type> keep_running_{io_.get_executor()};
  caf::detail::thread_safe_actor_clock clock_;
  std::thread control_thread_;
  std::thread clock_thread_;
};

// BASP wants a port number to file an actor under, though the socket is ours.
constexpr uint16_t kPortLabel = 1;

caf::actor basp_broker(caf::actor_system& system) {
  return system.middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP"));
}

}  // namespace

System::System() {
  config_.load<caf::io::middleman>();
  config_.add_message_type<pb::Join>("tugline.Join");
  config_.add_message_type<pb::Heartbeat>("tugline.Heartbeat");
  config_.add_message_type<pb::Failure>("tugline.Failure");
  config_.add_message_type<pb::Command>("tugline.Command");
  config_.add_message_type<pb::CommandResult>("tugline.CommandResult");
  config_.add_message_type<pb::Request>("tugline.Request");
  config_.module_factories.emplace_back(
      [](caf::actor_system& system) { return new AsioScheduler(system); });
  config_.set("middleman.workers", 0);
  system_ = std::make_unique<caf::actor_system>(config_);
}

System::~System() = default;

asio::io_context& System::io() { return static_cast<AsioScheduler&>(system_->scheduler()).io(); }

void System::run_on_control_thread(const std::function<void()>& work) {
  std::packaged_task<void()> task(work);
  std::future<void> done = task.get_future();
  asio::post(io(), std::move(task));
  done.get();
}

void System::serve(FileDescriptor socket, const RemoteCoordinator& coordinator) {
  caf::anon_send(basp_broker(*system_), caf::publish_atom::value,
                 system_->middleman().backend().new_scribe(socket.release()), kPortLabel,
                 caf::actor_cast<caf::strong_actor_ptr>(coordinator),
                 system_->message_types<RemoteCoordinator>());
}

RemoteCoordinator System::join(FileDescriptor socket) {
  RemoteCoordinator coordinator;
  std::string problem = "it is not a tugline coordinator";
  caf::scoped_actor self(*system_);
  self->request(basp_broker(*system_), kHandshakeTimeout, caf::connect_atom::value,
                system_->middleman().backend().new_scribe(socket.release()), kPortLabel)
      .receive(
          [&](const caf::node_id&, const caf::strong_actor_ptr& actor,
              const std::set<std::string>& interface) {
            if (system_->assignable<RemoteCoordinator>(interface)) {
              coordinator = caf::actor_cast<RemoteCoordinator>(actor);
            }
          },
          [&](const caf::error& error) { problem = system_->render(error); });
  if (!coordinator) throw Error(pb::Failure::NODE, "could not join the job: ", problem);
  return coordinator;
}

void System::stop(const caf::actor_addr& actor) {
  const caf::scoped_actor self(*system_);
  self->send_exit(actor, caf::exit_reason::user_shutdown);
  self->wait_for(actor);
}

}  // namespace tugline
