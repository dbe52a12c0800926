#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <mutex>
#include <unordered_map>

#include "messages/envelope.pb.h"
#include "runtime/base/error.h"
#include "runtime/rpc/operations.h"

namespace tugline {

template <class Request>
using ReplyFuture = std::future<Reply<ReplyOf<Request>>>;

pb::ActorAddress actor_address(pb::ActorAddress::Kind kind, int rank, int id = 0);

/// `rpc` is a `pb::RpcRequest` or a `pb::RpcReply`. Its body is null if the type is unknown here.
google::protobuf::Message* body_of(google::protobuf::Message& rpc);
void set_body(google::protobuf::Message& rpc, google::protobuf::Message&& body);

/// Throws if a message that needs tensors has come without them.
const TensorBundle& required(const BundlePtr& tensors);

/// Carries requests to the service actors of any rank and brings back their replies, outside the
/// coordinator's rounds. Each rank has one, and any thread may use it. The requests of one thread
/// to one actor arrive in order, and replies come in any order.
class RpcRouter {
 public:
  /// It is called exactly once for a request, on any thread.
  using OnReply = std::function<void(pb::RpcReply, BundlePtr)>;
  /// Hands a request to an actor of this rank, without waiting. What it throws goes to the sender.
  using Dispatch = std::function<void(pb::RpcRequest&, BundlePtr, const OnReply&)>;
  /// Sends an envelope to another rank, without waiting.
  using Transmit = std::function<void(int rank, pb::Envelope, BundlePtr)>;

  RpcRouter(Dispatch dispatch, Transmit transmit)
      : dispatch_(std::move(dispatch)), transmit_(std::move(transmit)) {}

  void set_rank(int rank) { rank_ = rank; }

  /// The future throws the actor's failure or the job's, so it never hangs. A compute thread must
  /// not wait for it, because replies from other ranks arrive on that thread.
  template <class Request>
  ReplyFuture<Request> call(const pb::ActorAddress& to, Request body, BundlePtr tensors = nullptr) {
    pb::RpcRequest request;
    *request.mutable_to() = to;
    request.set_reuses_buffers(kReusesBuffers<Request>);
    set_body(request, std::move(body));
    const auto promise = std::make_shared<std::promise<Reply<ReplyOf<Request>>>>();
    ReplyFuture<Request> future = promise->get_future();
    OnReply fulfil = [promise](pb::RpcReply reply, BundlePtr results) {
      auto* message = dynamic_cast<ReplyOf<Request>*>(body_of(reply));
      message != nullptr ? promise->set_value({std::move(*message), std::move(results)})
                         : promise->set_exception(error_in(reply));
    };
    send(std::move(request), std::move(tensors), std::move(fulfil));
    return future;
  }

  /// The untyped form of `call`. Both throw the job's failure once the router is closed.
  void send(pb::RpcRequest request, BundlePtr tensors, OnReply on_reply);
  /// Takes a request or a reply from the message bus.
  void receive(pb::Envelope envelope, BundlePtr tensors);

  /// Fails every pending and later request with the first such cause.
  void close(pb::Failure cause);
  /// Long work checks this flag, and stops once it is set.
  const std::atomic<bool>& is_closed() const { return is_closed_; }

 private:
  static std::exception_ptr error_in(const pb::RpcReply& reply);
  void route(int rank, pb::Envelope envelope, BundlePtr tensors, bool reuses_buffers);
  void serve(int sender, pb::RpcRequest& request, BundlePtr tensors);

  const Dispatch dispatch_;
  const Transmit transmit_;
  std::atomic<int> rank_ = 0;
  std::atomic<bool> is_closed_ = false;
  std::mutex mutex_;
  uint64_t last_id_ = 0;
  std::unordered_map<uint64_t, OnReply> pending_;
  pb::Failure cause_;
};

}  // namespace tugline
