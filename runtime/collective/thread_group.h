#pragma once

#include <memory>
#include <string>

#include "runtime/collective/communicator.h"

namespace tugline {

/// Joins a group of threads in this process, which find each other by `name`. They read each
/// other's tensors in place.
std::unique_ptr<Communicator> join_thread_group(const std::string& name, int rank, int size);

}  // namespace tugline
