#pragma once

#include <memory>

#include "runtime/collective/communicator.h"

namespace tugline {

/// `group` takes only tensors on `home`, and the result takes any. Those that are elsewhere are
/// copied there and back, which waits for their device.
std::unique_ptr<Communicator> for_any_device(std::unique_ptr<Communicator> group, c10::Device home);

}  // namespace tugline
