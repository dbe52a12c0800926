#pragma once

#include "runtime/device/device_graph.h"
#include "tests/simulated_gpu/memory.h"

namespace tugline::simulated {

struct Launch {
  std::string name;
  std::vector<Touch> touches;
  /// The work refers to device memory by address, and keeps no tensor alive.
  std::function<void()> run;
};

struct Recording : std::enable_shared_from_this<Recording> {
  std::vector<Launch> launches;
  /// The first thing that could not be recorded.
  std::string failure;
  std::shared_ptr<Pool> pool;
  at::Generator generator;
  /// For the next random op that is recorded, and for all of the replay under way.
  std::optional<uint64_t> offset;
  uint64_t seed = 0;
};

/// Runs the work, or records it if the stream is recording. Returns whether it has run.
bool launch(StreamQueue& queue, Launch work);

/// If this thread is recording, throws and invalidates the recording.
void refuse_while_recording(const std::string& what);

std::unique_ptr<DeviceGraph> new_graph();

}  // namespace tugline::simulated
