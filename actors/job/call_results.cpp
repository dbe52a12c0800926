#include "actors/job/call_results.h"

#include "runtime/base/error.h"

namespace tugline {

void reply_to_callers(Job& job, const CallResults& call_results) {
  RankCommands held;
  RankCommands releases;
  for (int rank = 1; rank < std::ssize(call_results); ++rank) {
    const auto& [result, values] = call_results[rank];
    *held.emplace_back(RankCommand{rank, {}, values}).command.mutable_call_result() = result;
    releases.emplace_back(RankCommand{rank, {}, nullptr}).command.mutable_release();
  }
  job.execute(std::move(held));
  job.send_one_way(std::move(releases));
}

void fail_callers(Job& job, const pb::Failure& failure) {
  // A fatal failure has reached them already.
  if (failure.fatal() || job.has_ended()) return;
  pb::CallResult call_result;
  *call_result.mutable_failure() = failure;
  reply_to_callers(job, CallResults(job.nodes().size(), {call_result, nullptr}));
}

void throw_if_failed(const pb::Request& request) {
  if (!request.has_failure()) return;
  throw Error(request.failure().kind(), "rank ", request.rank(), ": ", request.failure().message());
}

}  // namespace tugline
