#pragma once

#include <memory>

#include "runtime/device/device_graph.h"

namespace tugline {

/// Returns an empty graph for the thread's current device.
std::unique_ptr<DeviceGraph> new_cuda_graph();

}  // namespace tugline
