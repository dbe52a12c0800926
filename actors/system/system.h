#pragma once

#include <boost/asio/io_context.hpp>

#include <functional>
#include <memory>

#include "actors/protocol.h"
#include "runtime/base/file_descriptor.h"

namespace tugline {

/// A CAF actor system whose actors run on one Asio thread, the control thread, which sleeps while
/// there is nothing to do. With protocol.h and compute_loop.h it holds all that is particular to
/// CAF 0.17. Destruction waits for every actor to end.
class System {
 public:
  System();
  System(const System&) = delete;
  System& operator=(const System&) = delete;
  ~System();

  caf::actor_system& actors() { return *system_; }
  boost::asio::io_context& io();

  /// Runs `work` on the control thread, waits for it, and throws what it throws.
  void run_on_control_thread(const std::function<void()>& work);

  /// Offers the coordinator to the peer of an authenticated socket. No port is ever published.
  void serve(FileDescriptor socket, const RemoteCoordinator& coordinator);
  /// The other end of `serve`. It blocks, so call it outside actors.
  RemoteCoordinator join(FileDescriptor socket);

  /// A thread that has made a system or an actor holds CAF's logger, and destruction on another
  /// thread would wait for it to end. Call this before the thread goes back to its owner.
  static void release_this_thread() { caf::logger::set_current_actor_system(nullptr); }

  /// Ends a local actor and waits for it.
  void stop(const caf::actor_addr& actor);

 private:
  caf::actor_system_config config_;
  std::unique_ptr<caf::actor_system> system_;
};

}  // namespace tugline
