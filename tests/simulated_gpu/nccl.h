#pragma once

#include "runtime/collective/nccl.h"

namespace tugline::simulated {

std::string new_nccl_id();

/// Stricter than NCCL: each call holds up the host until its peers have made theirs.
std::unique_ptr<DeviceCommunicator> open_nccl(const std::string& id, int rank, int size,
                                              int device);

}  // namespace tugline::simulated
