#pragma once

#include "messages/cluster.pb.h"

namespace tugline {

pb::KernelSettings current_kernel_settings();

/// Changes only what differs, so that it never touches the switches of the caller's process.
void apply_kernel_settings(const pb::KernelSettings& settings);

/// How many threads a kernel uses when the calling thread runs it.
int kernel_threads();

/// libtorch also makes `count` the default of threads that have not run a kernel yet.
void set_kernel_threads(int count);

}  // namespace tugline
