#pragma once

#include <memory>

#include "runtime/collective/communicator.h"

namespace tugline {

/// `group` takes only tensors on `home`, and the result takes any. Those that are elsewhere are
/// copied there and back, which waits for their device.
std::unique_ptr<Communicator> for_any_device(std::unique_ptr<Communicator> group, c10::Device home);

/// Whether no two of the `size` ranks have the same GPU, as NCCL needs. All get the same answer.
bool have_a_gpu_each(Rendezvous& rendezvous, int ring, int rank, int size, int gpu);

}  // namespace tugline
