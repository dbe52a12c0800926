#include "runtime/collective/nccl.h"

#include <ATen/ops/empty.h>

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"
#include "runtime/tensor/label.h"
#include "runtime/tensor/parcel.h"

namespace tugline {

std::unique_ptr<DeviceCommunicator> connect_nccl(Rendezvous& rendezvous, int ring, int rank,
                                                 int size, int device) {
  const GpuLibrary& cuda = require_gpu(device);
  const std::string key = cat("nccl/", ring);
  const std::string id = rank == 0 ? cuda.new_nccl_id() : rendezvous.await(key);
  if (rank == 0) rendezvous.publish(key, id);
  return cuda.open_nccl(id, rank, size, device);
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
