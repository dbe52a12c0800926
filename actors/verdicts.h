#pragma once

#include <vector>

#include "actors/job.h"

/// How rank 0 answers the requests of the other ranks' callers.
namespace tugline {

/// By rank, each with the values that its caller has asked for.
using Verdicts = std::vector<std::pair<pb::Verdict, ParcelPtr>>;

void tell_callers(Job& job, const Verdicts& verdicts);
void refuse_callers(Job& job, const pb::Failure& failure);

/// Throws a request that is a failure, with its rank.
void refuse_if_failed(const pb::Request& request);

}  // namespace tugline
