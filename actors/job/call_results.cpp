#include "actors/job/call_results.h"

#include "runtime/base/error.h"

namespace tugline {

void tell_callers(Job& job, const CallResults& call_results) {
  RankCommands held;
  RankCommands releases;
  for (int rank = 1; rank < std::ssize(call_results); ++rank) {
    held.emplace_back(RankCommand{rank, {}, call_results[rank].second})
        .command.set_call_result(call_results[rank].first.SerializeAsString());
    releases.emplace_back(RankCommand{rank, {}, nullptr}).command.mutable_release();
  }
  job.execute(std::move(held));
  job.post(std::move(releases));
}

void refuse_callers(Job& job, const pb::Failure& failure) {
  // A fatal failure has reached them already.
  if (failure.fatal() || job.has_ended()) return;
  pb::CallResult call_result;
  *call_result.mutable_failure() = failure;
  tell_callers(job, CallResults(job.nodes().size(), {call_result, nullptr}));
}

void refuse_if_failed(const pb::Request& request) {
  if (!request.has_failure()) return;
  throw Error(request.failure().kind(), "rank ", request.rank(), ": ", request.failure().message());
}

}  // namespace tugline
