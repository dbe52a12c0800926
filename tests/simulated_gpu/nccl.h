#pragma once

#include "runtime/collective/nccl.h"

namespace tugline::simulated {

struct Lane;

/// Whether what is put on that stream now need not wait for this thread's last all-reduce.
bool is_beside_a_reduction(const Lane& lane);

std::string new_nccl_id();

/// Stricter than NCCL: each call holds up the host until its peers have made theirs.
std::unique_ptr<DeviceCommunicator> open_nccl(const std::string& id, int rank, int size,
                                              int device);

}  // namespace tugline::simulated
