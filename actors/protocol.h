#pragma once

#include <caf/all.hpp>

#include <concepts>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "messages/fleet.pb.h"
#include "messages/post.pb.h"
#include "runtime/rpc/rank_command.h"

namespace tugline::pb {

/// CAF's own encoding corrupts floats, so a message crosses processes as protobuf's bytes.
template <class Inspector, std::derived_from<google::protobuf::Message> Message>
typename Inspector::result_type inspect(Inspector& inspector, Message& message) {
  std::string bytes;
  if constexpr (Inspector::reads_state) {
    bytes = message.SerializeAsString();
    return inspector(bytes);
  } else {
    auto parse = [&]() -> caf::error {
      return message.ParseFromString(bytes) ? caf::error() : caf::sec::invalid_argument;
    };
    return inspector(bytes, caf::meta::load_callback(parse));
  }
}

}  // namespace tugline::pb

namespace tugline {

struct RoundResult {
  /// The first failure. Ranks that had not answered by then may still be at work.
  std::optional<pb::Failure> failure;
  uint64_t ticket = 0;
  /// What each rank answered with, by rank.
  std::vector<BundlePtr> bundles;
  /// The answers that have trace events.
  std::vector<pb::CommandResult> traced;
  std::vector<pb::Join> nodes;
  /// Of a round that gathers, by rank.
  std::vector<pb::Request> requests;
};

/// Orders that the coordinator gives out once all nodes have joined, and the promise of their end.
struct Round {
  RankCommands commands = {};
  /// It has no commands, and waits for a request from every other rank.
  bool gathers = false;
  /// Its commands have no results.
  bool posts = false;
  bool is_traced = false;
  std::promise<RoundResult> result = {};
};
using RoundPtr = std::shared_ptr<Round>;

}  // namespace tugline

// These never leave their process.
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(tugline::BundlePtr)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(tugline::RoundPtr)

/// What each actor understands. docs/architecture.md has the picture.
namespace tugline {

/// The compute thread is free for this interceptor's ops.
using TurnAtom = caf::atom_constant<caf::atom("turn")>;
/// There may be something to read or to deliver.
using PollAtom = caf::atom_constant<caf::atom("poll")>;
/// A Sink has seen the last token of an attempt.
using FinishedAtom = caf::atom_constant<caf::atom("finished")>;

/// In a standing run, the scope with this number has been given a call.
using AdmitAtom = caf::atom_constant<caf::atom("admit")>;

/// To a node's heartbeat client, with the job's `restarts` and `saves_on_sigterm`.
using PolicyAtom = caf::atom_constant<caf::atom("policy")>;

/// From a node that rank 0 has not started: how it is ending, if it is; what its flight recorder
/// tells; and whether it would name any signal that can be caught. To its own heartbeat client: it
/// is ending.
using FlightRecordAtom = caf::atom_constant<caf::atom("logbook")>;

using Interceptor =
    caf::typed_actor<caf::reacts_to<pb::TaskMessage, BundlePtr>, caf::reacts_to<TurnAtom>>;

/// The number is the rank to deliver to, which may be the bus's own.
using MessageBus =
    caf::typed_actor<caf::reacts_to<int32_t, pb::Envelope, BundlePtr>, caf::reacts_to<PollAtom>>;

/// The number is the sender's rank.
using ResidentActor = caf::typed_actor<caf::reacts_to<int32_t, pb::Letter, BundlePtr>>;

/// A carrier as other processes see it. In its own, `close_atom` ends a standing run.
using RemoteCarrier = caf::typed_actor<caf::reacts_to<pb::Command>>;
using Carrier =
    RemoteCarrier::extend<caf::reacts_to<pb::Command, BundlePtr>,
                          caf::reacts_to<FinishedAtom, uint64_t>,
                          caf::reacts_to<AdmitAtom, int32_t>, caf::reacts_to<caf::close_atom>>;

/// The coordinator as other processes see it. The pointer is the node's carrier. The sender
/// of a `Join` is sent a `pb::Failure` if its node is refused, or the job fails.
using RemoteCoordinator = caf::typed_actor<
    caf::reacts_to<pb::Join, caf::strong_actor_ptr>,
    caf::replies_to<pb::Heartbeat, caf::strong_actor_ptr>::with<pb::Heartbeat>,
    caf::reacts_to<FlightRecordAtom, std::string, std::string, bool, caf::strong_actor_ptr>,
    caf::reacts_to<pb::CommandResult>, caf::reacts_to<pb::Request>>;
using Coordinator =
    RemoteCoordinator::extend<caf::reacts_to<pb::CommandResult, BundlePtr>,
                              caf::reacts_to<RoundPtr>, caf::reacts_to<MessageBus>,
                              caf::reacts_to<pb::Cancel>, caf::reacts_to<caf::tick_atom>>;

}  // namespace tugline
