#pragma once

#include <vector>

#include "actors/job/job.h"

/// How rank 0 answers the requests of the other ranks' callers.
namespace tugline {

/// By rank, each with the values that its caller has asked for.
using CallResults = std::vector<std::pair<pb::CallResult, BundlePtr>>;

void reply_to_callers(Job& job, const CallResults& call_results);
void fail_callers(Job& job, const pb::Failure& failure);

/// Throws the failure that a request carries, if any, with its rank.
void throw_if_failed(const pb::Request& request);

}  // namespace tugline
