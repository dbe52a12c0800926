#include "actors/verdicts.h"

#include "runtime/base/error.h"

namespace tugline {

void tell_callers(Job& job, const Verdicts& verdicts) {
  Orders held;
  Orders releases;
  for (int rank = 1; rank < std::ssize(verdicts); ++rank) {
    held.emplace_back(Order{rank, {}, verdicts[rank].second})
        .command.set_verdict(verdicts[rank].first.SerializeAsString());
    releases.emplace_back(Order{rank, {}, nullptr}).command.mutable_release();
  }
  job.execute(std::move(held));
  job.post(std::move(releases));
}

void refuse_callers(Job& job, const pb::Failure& failure) {
  // A fatal failure has reached them already.
  if (failure.fatal() || job.has_ended()) return;
  pb::Verdict verdict;
  *verdict.mutable_failure() = failure;
  tell_callers(job, Verdicts(job.nodes().size(), {verdict, nullptr}));
}

void refuse_if_failed(const pb::Request& request) {
  if (!request.has_failure()) return;
  throw Error(request.failure().kind(), "rank ", request.rank(), ": ", request.failure().message());
}

}  // namespace tugline
