#include "runtime/rpc/router.h"

namespace tugline {

pb::ActorAddress actor_address(pb::ActorAddress::Kind kind, int rank, int id) {
  pb::ActorAddress address;
  address.set_kind(kind);
  address.set_rank(rank);
  address.set_id(id);
  return address;
}

google::protobuf::Message* body_of(google::protobuf::Message& rpc) {
  const auto* reflection = rpc.GetReflection();
  const auto* field = reflection->GetOneofFieldDescriptor(rpc, rpc.GetDescriptor()->oneof_decl(0));
  return field != nullptr ? reflection->MutableMessage(&rpc, field) : nullptr;
}

void set_body(google::protobuf::Message& rpc, google::protobuf::Message&& body) {
  const auto* bodies = rpc.GetDescriptor()->oneof_decl(0);
  int index = 0;
  while (bodies->field(index)->message_type() != body.GetDescriptor())
    TUGLINE_CHECK(++index < bodies->field_count(), "rpc.proto lacks ", body.GetTypeName());
  body.GetReflection()->Swap(&body,
                             rpc.GetReflection()->MutableMessage(&rpc, bodies->field(index)));
}

const TensorBundle& required(const BundlePtr& tensors) {
  TUGLINE_CHECK(tensors != nullptr, "a message has come without its tensors");
  return *tensors;
}

std::exception_ptr RpcRouter::error_in(const pb::RpcReply& reply) {
  return std::make_exception_ptr(
      reply.has_failure() ? Error(reply.failure())
                          : Error(pb::Failure::INTERNAL, "a reply is not of its request's type"));
}

void RpcRouter::send(pb::RpcRequest request, BundlePtr tensors, OnReply on_reply) {
  {
    const std::scoped_lock lock(mutex_);
    if (is_closed_) throw Error(cause_);
    request.set_id(++last_id_);
    pending_.emplace(last_id_, std::move(on_reply));
  }
  const int rank = request.to().rank();
  const bool reuses_buffers = request.reuses_buffers();
  pb::Envelope envelope;
  *envelope.mutable_request() = std::move(request);
  route(rank, std::move(envelope), std::move(tensors), reuses_buffers);
}

void RpcRouter::route(int rank, pb::Envelope envelope, BundlePtr tensors, bool reuses_buffers) {
  envelope.set_sender(rank_);
  // Within a rank, messages skip the bus, and so do not wake the compute thread.
  if (rank == rank_) return receive(std::move(envelope), std::move(tensors));
  envelope.mutable_attachment()->set_one_off(!reuses_buffers);
  if (!is_closed_) transmit_(rank, std::move(envelope), std::move(tensors));
}

void RpcRouter::receive(pb::Envelope envelope, BundlePtr tensors) {
  std::unique_lock lock(mutex_);
  if (is_closed_) return;
  if (envelope.has_request()) {
    lock.unlock();
    return serve(envelope.sender(), *envelope.mutable_request(), std::move(tensors));
  }
  const auto pending = pending_.extract(envelope.reply().id());
  lock.unlock();
  TUGLINE_CHECK(!pending.empty(), "rank ", envelope.sender(), " has replied to no request");
  pending.mapped()(std::move(*envelope.mutable_reply()), std::move(tensors));
}

void RpcRouter::serve(int sender, pb::RpcRequest& request, BundlePtr tensors) {
  const OnReply respond = [this, sender, id = request.id(), reuses = request.reuses_buffers()](
                              pb::RpcReply reply, BundlePtr results) {
    reply.set_id(id);
    pb::Envelope envelope;
    *envelope.mutable_reply() = std::move(reply);
    route(sender, std::move(envelope), std::move(results), reuses);
  };
  try {
    dispatch_(request, std::move(tensors), respond);
  } catch (const std::exception& error) {
    pb::RpcReply reply;
    *reply.mutable_failure() = to_failure(error);
    respond(std::move(reply), nullptr);
  }
}

void RpcRouter::close(pb::Failure cause) {
  std::unique_lock lock(mutex_);
  if (is_closed_.exchange(true)) return;
  cause_ = std::move(cause);
  cause_.set_fatal(true);
  pb::RpcReply reply;
  *reply.mutable_failure() = cause_;
  const auto pending = std::exchange(pending_, {});
  lock.unlock();
  for (const auto& [id, on_reply] : pending) on_reply(reply, nullptr);
}

}  // namespace tugline
