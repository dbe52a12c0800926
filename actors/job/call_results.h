#pragma once

#include <vector>

#include "actors/job/job.h"

/// How rank 0 answers the requests of the other ranks' callers.
namespace tugline {

/// By rank, each with the values that its caller has asked for.
using CallResults = std::vector<std::pair<pb::CallResult, BundlePtr>>;

void tell_callers(Job& job, const CallResults& call_results);
void refuse_callers(Job& job, const pb::Failure& failure);

/// Throws a request that is a failure, with its rank.
void refuse_if_failed(const pb::Request& request);

}  // namespace tugline
