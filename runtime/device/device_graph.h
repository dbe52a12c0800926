#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>

namespace tugline {

/// A CUDA graph: kernels that are captured once, and replayed by one call on the same addresses.
class DeviceGraph {
 public:
  DeviceGraph() = default;
  DeviceGraph(const DeviceGraph&) = delete;
  DeviceGraph& operator=(const DeviceGraph&) = delete;
  virtual ~DeviceGraph() = default;

  /// Starts a stream capture: until `end`, work on this thread's current stream is recorded and
  /// does not run. A call that would synchronise with the device throws.
  ///
  /// Allocations come from the graph's own memory pool, or from that of `sharing`. A replay may
  /// then overwrite the outputs of the pool's other graphs.
  virtual void begin(DeviceGraph* sharing) = 0;
  /// During capture, sets the Philox offset of the next random op, whether that op is given the
  /// returned generator or none. Offsets must increase.
  virtual at::Generator seek(uint64_t offset) = 0;
  /// Always ends the recording, and throws if that has failed.
  virtual void end() = 0;
  /// Replays on the current stream. Random ops draw what a generator with that seed would give.
  virtual void replay(uint64_t seed) = 0;
};

}  // namespace tugline
