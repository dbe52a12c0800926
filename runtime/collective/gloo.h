#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "runtime/collective/communicator.h"

namespace tugline {

inline constexpr std::chrono::seconds kGlooDialPatience{30};

/// A group over the Gloo inside libtorch, with sockets on `ip` alone. It returns once all ranks
/// are connected, and uses `rendezvous` no longer. `patience` bounds only the dialling.
std::unique_ptr<Communicator> connect_gloo(Rendezvous& rendezvous, int rank, int size,
                                           const std::string& ip,
                                           std::chrono::milliseconds patience);

}  // namespace tugline
