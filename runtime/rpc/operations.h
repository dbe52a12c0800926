#pragma once

#include <type_traits>
#include <utility>

#include "messages/rpc.pb.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// The reply type of each request. These functions are only declared, for `ReplyOf`.
namespace operations {
pb::Done reply_to(pb::Interrupt);

pb::Done reply_to(pb::OpenTable);
pb::Rows reply_to(pb::PullRows);
pb::Applied reply_to(pb::PushGradients);
pb::Applied reply_to(pb::PutRows);
pb::RowDump reply_to(pb::DumpRows);
pb::Evicted reply_to(pb::ShrinkTable);
pb::TableSize reply_to(pb::GetTableSize);
pb::Done reply_to(pb::MarkSaved);
pb::Done reply_to(pb::CloseTable);

pb::Done reply_to(pb::StoreState);
pb::StateTensors reply_to(pb::FetchState);
pb::Done reply_to(pb::OpenDenseShard);
pb::StateTensors reply_to(pb::PushDenseGradients);
pb::WorkerInfo reply_to(pb::OpenWorker);
pb::PassOutputs reply_to(pb::RunPass);
pb::Done reply_to(pb::PrefetchPass);

pb::Done reply_to(pb::RendezvousSet);
pb::RendezvousValue reply_to(pb::RendezvousGet);

pb::Done reply_to(pb::TakeSnapshot);
pb::StateTensors reply_to(pb::ReadSnapshot);
pb::WrittenFile reply_to(pb::WriteSnapshot);
pb::InspectedFiles reply_to(pb::InspectFiles);

pb::RequestProgress reply_to(pb::SubmitRequest);
pb::RequestProgress reply_to(pb::AwaitProgress);
pb::Done reply_to(pb::CancelRequest);
pb::Done reply_to(pb::LeaveServing);
}  // namespace operations

template <class Request>
using ReplyOf = decltype(operations::reply_to(std::declval<Request>()));

template <class Type, class... Others>
concept OneOfTypes = (std::is_same_v<Type, Others> || ...);

/// See `pb::RpcRequest::reuses_buffers`.
template <class Request>
inline constexpr bool kReusesBuffers =
    OneOfTypes<Request, pb::PullRows, pb::PushGradients, pb::PutRows, pb::PushDenseGradients,
               pb::SubmitRequest, pb::AwaitProgress>;

/// Within a process, tensors are passed by reference, so nobody may change them once they are sent.
template <class Message>
struct Reply {
  Message message = {};
  BundlePtr tensors = nullptr;
};

}  // namespace tugline
