#include "runtime/collective/nccl.h"

#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"

namespace tugline {

std::string agree_on_nccl_id(Rendezvous& rendezvous, int ring, int rank, int device) {
  const std::string key = cat("nccl/", ring);
  if (rank != 0) return rendezvous.await(key);
  std::string id = require_gpu(device).new_nccl_id();
  rendezvous.publish(key, id);
  return id;
}

std::unique_ptr<DeviceCommunicator> connect_nccl(Rendezvous& rendezvous, int ring, int rank,
                                                 int size, int device) {
  const GpuLibrary& library = require_gpu(device);
  return library.open_nccl(agree_on_nccl_id(rendezvous, ring, rank, device), rank, size, device);
}

}  // namespace tugline
