#pragma once

#include <atomic>
#include <deque>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "actors/protocol.h"
#include "runtime/rank/sequencer.h"
#include "runtime/schedule/firing.h"
#include "runtime/transport/doorbell.h"
#include "runtime/transport/link.h"

namespace tugline {

/// A rank's compute thread. It runs the carrier, the message bus and the interceptors, so an edge
/// message goes from a peer's queue to a kernel without a thread hop.
///
/// Ops wait for a turn, which is given only when every message has been handled: so the task with
/// the least `PriorityKey` is chosen from all that can fire.
class ComputeLoop final : public caf::execution_unit {
 public:
  explicit ComputeLoop(caf::actor_system& system);
  ComputeLoop(const ComputeLoop&) = delete;
  ComputeLoop& operator=(const ComputeLoop&) = delete;
  /// Its actors must have ended.
  ~ComputeLoop() override;

  const Doorbell& doorbell() const { return doorbell_; }

  /// From any thread.
  void exec_later(caf::resumable* actor) override;

  /// Runs `work` on the compute thread, waits for it, and throws what it throws.
  void run_on_thread(const std::function<void()>& work);

  // Only the actors on this thread call the rest.

  /// Sends `PollAtom` to the bus when a link or the GPU sequencer needs it. Null links stop that.
  void watch(const Links* links, const GpuSequencer* sequencer, MessageBus bus, bool spin);
  /// This thread does the I/O of the links to those ranks only, since each costs it system calls.
  /// The other links ring its doorbell.
  void attend_to(const std::set<int>& peers);
  void request_turn(PriorityKey key, Interceptor interceptor);

 private:
  void run();
  void run_actors();
  void take_messages();
  bool links_need_service() const;
  bool has_backlog() const;
  bool poll_links() const;
  void set_link_state(Link::CallerState state) const;
  bool has_work() const;
  /// Returns whether work has come.
  bool spin();
  void give_turn();
  void wait_for_work();

  Doorbell doorbell_;
  std::deque<caf::resumable*> ready_;
  std::vector<std::pair<PriorityKey, Interceptor>> waiting_for_turn_;
  const Links* links_ = nullptr;
  std::vector<Link*> attended_;
  const GpuSequencer* sequencer_ = nullptr;
  MessageBus bus_;
  bool spin_ = false;

  std::mutex mutex_;
  std::vector<caf::resumable*> from_other_threads_;
  std::vector<std::packaged_task<void()>> calls_;
  std::atomic<bool> has_messages_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

/// The base of an actor that runs on the compute thread, whoever sends to it.
template <class Handle>
class ComputeActor : public Handle::base {
 public:
  ComputeActor(caf::actor_config& config, ComputeLoop& loop) : Handle::base(config), loop_(loop) {}

  using Handle::base::enqueue;
  void enqueue(caf::mailbox_element_ptr message, caf::execution_unit* /*sender*/) override {
    Handle::base::enqueue(std::move(message), &loop_);
  }

  void launch(caf::execution_unit* /*parent*/, bool lazy, bool hide) override {
    Handle::base::launch(&loop_, lazy, hide);
  }

 private:
  ComputeLoop& loop_;
};

}  // namespace tugline
