#pragma once

#include <memory>
#include <string>

namespace tugline {

class DeviceCommunicator;

/// All that libtugline_cuda.so offers. Nothing links against it: `require_gpu` loads it.
struct CudaLibrary {
  /// Goes up with each change to this table, or to a class that crosses it.
  static constexpr int kVersion = 1;

  int version = kVersion;
  /// torch looks for its CUDA half once, and keeps the answer.
  bool (*torch_has_found_cuda)();
  /// One rank makes the id, and must live until all have connected.
  std::string (*new_nccl_id)();
  /// Starts to connect, and does not wait. The ranks of a group have a device each.
  std::unique_ptr<DeviceCommunicator> (*open_nccl)(const std::string& id, int rank, int size,
                                                   int device);
};

/// Loads torch's CUDA libraries and then ours, for good. Throws a CONFIG error that says what is
/// missing, unless this process can use the GPU of that index. A process without Python must
/// call it before anything asks torch about devices.
const CudaLibrary& require_gpu(int index);

}  // namespace tugline
