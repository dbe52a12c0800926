#include "runtime/collective/nccl.h"

#include <ATen/ops/empty.h>

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/tensor_meta.h"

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

BundlePtr nccl_id_bundle(const std::string& id) {
  TUGLINE_CHECK(std::ssize(id) == kNcclIdBytes, "an NCCL id of ", id.size(), " bytes");
  BundlePtr bundle = make_bundle({at::empty({kNcclIdBytes}, at::kByte)});
  std::memcpy(bundle->tensors[0].data_ptr(), id.data(), id.size());
  bundle->labels.emplace_back().set_is_nccl_id(true);
  return bundle;
}

std::string nccl_id_of(const TensorBundle& bundle) {
  if (bundle.tensors.size() != 1 || bundle.labels.size() != 1 || !bundle.labels[0].is_nccl_id())
    throw Error(pb::Failure::CONFIG, "expected one tensor that is labelled as an NCCL id");
  check_meta(bundle.labels[0], bundle.tensors[0]);
  return {static_cast<const char*>(bundle.tensors[0].const_data_ptr()), kNcclIdBytes};
}

}  // namespace tugline
