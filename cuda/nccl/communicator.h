#pragma once

#include <memory>
#include <string>

#include "runtime/collective/nccl.h"

/// The functions of `GpuLibrary` that are about NCCL.
namespace tugline {

std::string new_nccl_id();
std::unique_ptr<DeviceCommunicator> open_nccl(const std::string& id, int rank, int size,
                                              int device);

}  // namespace tugline
