#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>

namespace tugline {

/// Kernels that are recorded once, and then launched with one call on the same addresses.
class DeviceGraph {
 public:
  DeviceGraph() = default;
  DeviceGraph(const DeviceGraph&) = delete;
  DeviceGraph& operator=(const DeviceGraph&) = delete;
  virtual ~DeviceGraph() = default;

  /// Until `end`, what this thread puts on its current stream is recorded and does not run. A call
  /// that would wait for the device throws.
  ///
  /// What it allocates comes from a pool of its own, or from that of `sharing`. A replay may then
  /// overwrite whatever the pool's other graphs have made.
  virtual void begin(DeviceGraph* sharing) = 0;
  /// While recording: the next random op draws from that offset on, whether it is given the
  /// returned generator or none. Offsets must rise.
  virtual at::Generator seek(uint64_t offset) = 0;
  /// Always ends the recording, and throws if that has failed.
  virtual void end() = 0;
  /// On the current stream. Its random ops draw what a generator with that seed would give.
  virtual void replay(uint64_t seed) = 0;
};

}  // namespace tugline
