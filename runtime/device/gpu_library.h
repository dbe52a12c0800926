#pragma once

#include <c10/core/DeviceType.h>

#include <memory>
#include <string>

namespace tugline {

class DeviceCommunicator;
class DeviceGraph;

using GraphFactory = std::unique_ptr<DeviceGraph> (*)();

/// The functions that a GPU needs beyond libtorch's generic streams, events and allocators.
/// libtugline_cuda.so provides them. Nothing links against it: `require_gpu` loads it.
struct GpuLibrary {
  /// Increase this with each change to this table, or to a class that is passed through it.
  static constexpr int kVersion = 3;

  int version = kVersion;
  c10::DeviceType type;
  /// Whether torch has found its CUDA libraries. It looks only once, and caches the answer.
  bool (*torch_has_found_it)();
  int (*count)();
  /// Returns an id that is the same in every process that sees this GPU, under any index.
  std::string (*identity)(int index);
  GraphFactory new_graph;
  /// One rank makes the id, and must live until all have connected.
  std::string (*new_nccl_id)();
  /// Starts to connect, and does not wait. The ranks of a group have a device each.
  std::unique_ptr<DeviceCommunicator> (*open_nccl)(const std::string& id, int rank, int size,
                                                   int device);
};

/// Loads torch's CUDA libraries and then ours, permanently. Throws a CONFIG error that says what is
/// missing, unless this process can use the GPU of that index. A process without Python must
/// call it before anything asks torch about devices.
///
/// `TUGLINE_GPU_LIBRARY` names another library to load, such as the tests' simulated GPU.
const GpuLibrary& require_gpu(int index);

}  // namespace tugline
