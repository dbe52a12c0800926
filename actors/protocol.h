#pragma once

#include <caf/all.hpp>

#include <concepts>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/rpc/operations.h"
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
  /// The first failure. Ranks that had not replied by then may still be at work.
  std::optional<pb::Failure> failure;
  uint64_t round_id = 0;
  /// The tensors of each rank's result, by rank.
  std::vector<BundlePtr> bundles;
  /// The results that have trace events.
  std::vector<pb::CommandResult> traced;
  /// Only the first round has them.
  std::vector<pb::Join> nodes;
  /// The callers' requests by rank, if the round gathers them.
  std::vector<pb::Request> requests;
};

/// Commands that the coordinator sends once all nodes have joined, and the promise of their result.
struct Round {
  RankCommands commands = {};
  /// It has no commands, and waits for a request from every other rank.
  bool gathers = false;
  /// Its commands have no results.
  bool is_one_way = false;
  bool is_traced = false;
  std::promise<RoundResult> result = {};
};
using RoundPtr = std::shared_ptr<Round>;

struct PrefetchedPass;
using PrefetchedPassPtr = std::shared_ptr<PrefetchedPass>;

/// The error response of an actor, which holds a `pb::Failure`.
inline caf::error to_caf_error(const std::exception& error) {
  return {1, caf::atom("tugline"), caf::make_message(to_failure(error))};
}

}  // namespace tugline

// These never leave their process.
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(tugline::BundlePtr)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(tugline::RoundPtr)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(tugline::PrefetchedPassPtr)

/// What each actor understands. docs/architecture.md has the picture.
namespace tugline {

/// The compute thread is free for this interceptor's ops.
using TurnAtom = caf::atom_constant<caf::atom("turn")>;
/// There may be something to read or to deliver.
using PollAtom = caf::atom_constant<caf::atom("poll")>;
/// A Sink has received the last edge message of a run.
using FinishedAtom = caf::atom_constant<caf::atom("finished")>;

/// In a persistent run, the scheduler has a batch for the scope with this number.
using AdmitAtom = caf::atom_constant<caf::atom("admit")>;

/// Goes to a node's heartbeat client, with the job's `restarts` and `saves_on_sigterm`.
using PolicyAtom = caf::atom_constant<caf::atom("policy")>;

/// A node that rank 0 did not start sends this to the coordinator, with the cause of its exit if it
/// is exiting, its flight record, and whether it reports fatal signals. The crash handler sends it
/// to the node's own heartbeat client, to have that report at once.
using FlightRecordAtom = caf::atom_constant<caf::atom("record")>;

/// The served request with this id has made progress.
using ProgressAtom = caf::atom_constant<caf::atom("progress")>;

using Interceptor =
    caf::typed_actor<caf::reacts_to<pb::TaskMessage, BundlePtr>, caf::reacts_to<TurnAtom>>;

/// The number is the rank to deliver to, which may be the bus's own.
using MessageBus =
    caf::typed_actor<caf::reacts_to<int32_t, pb::Envelope, BundlePtr>, caf::reacts_to<PollAtom>>;

/// Replies with the rank's live tensors of those names.
using StateSource = caf::typed_actor<caf::replies_to<pb::StateNames>::with<BundlePtr>>;

/// A carrier as other processes see it. In its own, `close_atom` ends a persistent run.
using RemoteCarrier = caf::typed_actor<caf::reacts_to<pb::Command>>;
using Carrier = RemoteCarrier::extend<
    caf::reacts_to<pb::Command, BundlePtr>, caf::reacts_to<FinishedAtom, uint64_t>,
    caf::reacts_to<AdmitAtom, int32_t>, caf::reacts_to<caf::close_atom>>::extend_with<StateSource>;

/// The coordinator as other processes see it. The pointer is the node's carrier. The sender
/// of a `Join` is sent a `pb::Failure` if its node is refused, or the job fails.
using RemoteCoordinator = caf::typed_actor<
    caf::reacts_to<pb::Join, caf::strong_actor_ptr>,
    caf::replies_to<pb::Heartbeat, caf::strong_actor_ptr>::with<pb::Heartbeat>,
    caf::reacts_to<FlightRecordAtom, std::string, std::string, bool, caf::strong_actor_ptr>,
    caf::reacts_to<pb::CommandResult>, caf::reacts_to<pb::Request>>;
/// `redirect_atom` ends the job, and has its nodes dial again for the next one.
using Coordinator =
    RemoteCoordinator::extend<caf::reacts_to<pb::CommandResult, BundlePtr>,
                              caf::reacts_to<RoundPtr>, caf::reacts_to<MessageBus>,
                              caf::reacts_to<pb::Cancel>, caf::reacts_to<caf::redirect_atom>,
                              caf::reacts_to<caf::tick_atom>>;

// The service actors follow. `RpcRouter::call` reaches them from any rank.

/// For example, `Serves<PullRows>` is `replies_to<PullRows, BundlePtr>::with<Rows, BundlePtr>`.
template <class Request>
using Serves =
    typename caf::replies_to<Request, BundlePtr>::template with<ReplyOf<Request>, BundlePtr>;

using TableShardActor =
    caf::typed_actor<Serves<pb::OpenTable>, Serves<pb::PullRows>, Serves<pb::PushGradients>,
                     Serves<pb::PutRows>, Serves<pb::DumpRows>, Serves<pb::ShrinkTable>,
                     Serves<pb::GetTableSize>, Serves<pb::MarkSaved>, Serves<pb::CloseTable>>;

using DenseShardActor = caf::typed_actor<Serves<pb::OpenDenseShard>, Serves<pb::StoreState>,
                                         Serves<pb::FetchState>, Serves<pb::PushDenseGradients>>;

using WorkerActor =
    caf::typed_actor<Serves<pb::OpenWorker>, Serves<pb::StoreState>, Serves<pb::FetchState>,
                     Serves<pb::RunPass>, caf::reacts_to<PrefetchedPassPtr>>;

using PrefetcherActor = caf::typed_actor<Serves<pb::PrefetchPass>>;

using RendezvousStoreActor = caf::typed_actor<Serves<pb::RendezvousSet>, Serves<pb::RendezvousGet>>;

using SnapshotStoreActor = caf::typed_actor<Serves<pb::TakeSnapshot>, Serves<pb::ReadSnapshot>,
                                            Serves<pb::WriteSnapshot>, Serves<pb::InspectFiles>>;

using SchedulerActor = caf::typed_actor<Serves<pb::SubmitRequest>, Serves<pb::AwaitProgress>,
                                        Serves<pb::CancelRequest>, Serves<pb::LeaveServing>,
                                        caf::reacts_to<ProgressAtom, uint64_t>>;

}  // namespace tugline
