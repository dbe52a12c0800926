#pragma once

#include "runtime/collective/nccl.h"

namespace tugline::simulated {

struct StreamQueue;

/// Whether what is put on that stream now need not wait for this thread's last all-reduce, or
/// for the all-to-all of a reduce-scatter.
bool is_beside_a_reduction(const StreamQueue& queue);

std::string new_nccl_id();

/// It is stricter than NCCL: each call blocks the host until its peers have made theirs.
std::unique_ptr<DeviceCommunicator> open_nccl(const std::string& id, int rank, int size,
                                              int device);

}  // namespace tugline::simulated
