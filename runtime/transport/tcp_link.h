#pragma once

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "runtime/transport/connection.h"
#include "runtime/transport/doorbell.h"
#include "runtime/transport/link.h"

namespace tugline {

/// Moves the bytes of a rank's TCP links while its compute thread runs kernels.
class NetworkThread {
 public:
  NetworkThread();
  NetworkThread(const NetworkThread&) = delete;
  NetworkThread& operator=(const NetworkThread&) = delete;
  ~NetworkThread();

  boost::asio::io_context& io() { return io_; }

 private:
  boost::asio::io_context io_{1};
  boost::asio::executor_work_guard<boost::asio::io_context::executor_type> busy_{
      io_.get_executor()};
  std::thread thread_;
};

/// A link to a rank on another host. Tensors are written from their own memory, and read into the
/// memory on which the receiver then computes.
class TcpLink final : public Link {
 public:
  /// The link rings `doorbell` when something has arrived.
  TcpLink(Connection connection, std::shared_ptr<NetworkThread> network, const Doorbell& doorbell);
  TcpLink(const TcpLink&) = delete;
  TcpLink& operator=(const TcpLink&) = delete;
  ~TcpLink() override;  // NOLINT(bugprone-exception-escape): it only posts.

  void send(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off) override;
  bool receive(pb::Envelope& envelope, BundlePtr& bundle) override;
  bool needs_service() const override;
  void set_caller_state(CallerState user) override;
  bool poll_io() override;

  /// Some thread calls `listener` with the message of `Lost` at once, even if the caller is busy.
  void on_loss(std::function<void(const std::string&)> listener);

 private:
  class Stream;
  std::shared_ptr<NetworkThread> network_;
  std::shared_ptr<Stream> stream_;
};

}  // namespace tugline
