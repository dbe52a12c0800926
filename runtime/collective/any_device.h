#pragma once

#include <memory>

#include "runtime/collective/communicator.h"

namespace tugline {

/// Wraps `group`, which accepts only tensors on `home`, so that it accepts tensors on any device.
/// Other tensors are copied to `home` and back, which synchronises their device.
std::unique_ptr<Communicator> for_any_device(std::unique_ptr<Communicator> group, c10::Device home);

}  // namespace tugline
