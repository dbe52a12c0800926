#pragma once

#include "runtime/device/gpu_library.h"
#include "tests/simulated_gpu/memory.h"

namespace tugline::simulated {

struct Launch {
  std::string name;
  std::vector<Touch> touches;
  /// It knows addresses, and owns no tensor of the device.
  std::function<void()> run;
};

struct Recording : std::enable_shared_from_this<Recording> {
  std::vector<Launch> launches;
  /// The first thing that could not be recorded.
  std::string failure;
};

/// Runs it, or records it if the stream is recording. Returns whether it has run.
bool launch(Lane& lane, Launch work);

/// If this thread is recording, throws and spoils the recording.
void refuse_while_recording(const std::string& what);

std::unique_ptr<DeviceGraph> new_graph();

}  // namespace tugline::simulated
