#pragma once

#include <filesystem>

#include "messages/cluster.pb.h"

namespace tugline {

/// Adds all that limits this process's threads: its affinity mask, the CPU quotas of its cgroup and
/// of those above it, and OMP_NUM_THREADS. /proc and the cgroups' mounts are looked for in `root`.
void add_cpu_limits(pb::Join& node, const std::filesystem::path& root = "/");

/// Returns the least of `bytes` and the memory limits of this process's cgroup and those above it.
uint64_t limited_memory(uint64_t bytes, const std::filesystem::path& root = "/");

}  // namespace tugline
