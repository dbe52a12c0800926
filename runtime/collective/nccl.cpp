#include "runtime/collective/nccl.h"

#include <ATen/ops/empty.h>

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"
#include "runtime/tensor/label.h"
#include "runtime/tensor/parcel.h"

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

ParcelPtr nccl_id_parcel(const std::string& id) {
  TUGLINE_CHECK(std::ssize(id) == kNcclIdBytes, "an NCCL id of ", id.size(), " bytes");
  ParcelPtr parcel = make_parcel({at::empty({kNcclIdBytes}, at::kByte)});
  std::memcpy(parcel->tensors[0].data_ptr(), id.data(), id.size());
  parcel->labels.emplace_back().set_is_nccl_id(true);
  return parcel;
}

std::string nccl_id_of(const Parcel& parcel) {
  if (parcel.tensors.size() != 1 || parcel.labels.size() != 1 || !parcel.labels[0].is_nccl_id())
    throw Error(pb::Failure::CONFIG, "expected one tensor that is labelled as an NCCL id");
  check_label(parcel.labels[0], parcel.tensors[0]);
  return {static_cast<const char*>(parcel.tensors[0].const_data_ptr()), kNcclIdBytes};
}

}  // namespace tugline
