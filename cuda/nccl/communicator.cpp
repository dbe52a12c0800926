#include "cuda/nccl/communicator.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/accumulate.h>

#include <cstring>
#include <numeric>

#include "cuda/nccl/group.h"
#include "runtime/base/error.h"
#include "runtime/tensor/tensor_meta.h"

namespace tugline {
namespace {

static_assert(sizeof(ncclUniqueId) == kNcclIdBytes);

ncclDataType_t summable(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kByte:
      return ncclUint8;
    case at::kChar:
      return ncclInt8;
    case at::kInt:
      return ncclInt32;
    case at::kLong:
      return ncclInt64;
    case at::kHalf:
      return ncclFloat16;
    case at::kBFloat16:
      return ncclBfloat16;
    case at::kFloat:
      return ncclFloat32;
    case at::kDouble:
      return ncclFloat64;
    default:
      throw Error(pb::Failure::CONFIG, "NCCL cannot add up tensors of dtype ", dtype);
  }
}

std::vector<size_t> in_bytes(const std::vector<int64_t>& rows, int64_t row_bytes) {
  std::vector<size_t> bytes;
  bytes.reserve(rows.size());
  for (const int64_t count : rows) {
    TUGLINE_CHECK(count >= 0, "an all-to-all of ", count, " rows");
    bytes.push_back(count * row_bytes);
  }
  return bytes;
}

class Nccl final : public DeviceCommunicator {
 public:
  Nccl(const ncclUniqueId& id, int rank, int size, c10::DeviceIndex device)
      : stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device)),
        group_(id, rank, size, stream_.stream()) {}

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }

  void all_reduce(const at::Tensor& tensor) override {
    const ncclDataType_t type = summable(c10::toRealValueType(tensor.scalar_type()));
    const size_t count = tensor.numel() * (tensor.is_complex() ? 2 : 1);
    enqueue({tensor}, [&] { group_.all_reduce(tensor.data_ptr(), count, type); });
  }

  at::Tensor all_gather(const at::Tensor& tensor) override {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes.insert(sizes.begin(), size());
    at::Tensor all = at::empty(sizes, tensor.options());
    enqueue({tensor, all},
            [&] { group_.all_gather(tensor.const_data_ptr(), all.data_ptr(), tensor.nbytes()); });
    return all;
  }

  at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                        std::vector<int64_t> rows_from) override {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    const int64_t rows = std::reduce(rows_to.begin(), rows_to.end());
    TUGLINE_CHECK(sizes.at(0) == rows, "an all-to-all sends ", rows, " rows of ", sizes[0]);
    sizes[0] = 1;
    const int64_t row_bytes = c10::multiply_integers(sizes) * tensor.element_size();
    sizes[0] = std::reduce(rows_from.begin(), rows_from.end());
    at::Tensor received = at::empty(sizes, tensor.options());
    enqueue({tensor, received}, [&] {
      group_.all_to_all(tensor.const_data_ptr(), in_bytes(rows_to, row_bytes), received.data_ptr(),
                        in_bytes(rows_from, row_bytes));
    });
    return received;
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    enqueue({tensor}, [&] { group_.broadcast(tensor.data_ptr(), tensor.nbytes(), root); });
  }

  void send(const at::Tensor& tensor, int peer) override {
    enqueue({tensor}, [&] { group_.send(tensor.const_data_ptr(), tensor.nbytes(), peer); });
  }

  void receive(const at::Tensor& tensor, int peer) override {
    enqueue({tensor}, [&] { group_.receive(tensor.data_ptr(), tensor.nbytes(), peer); });
  }

  void wait() override {
    const c10::DeviceGuard guard(stream_.device());
    group_.wait();
  }

  void close() override {
    const c10::DeviceGuard guard(stream_.device());
    group_.close();
  }

  void interrupt() override { group_.abort(); }

 private:
  /// Forks from the caller's stream and joins it again, so to the allocator it is a kernel of that
  /// stream. `record_stream` would add nothing, and after a failed kernel the freeing of a recorded
  /// tensor ends the process.
  void enqueue(std::initializer_list<at::Tensor> tensors, const std::function<void()>& launch) {
    for (const at::Tensor& tensor : tensors) {
      TUGLINE_CHECK(tensor.device() == stream_.device(), "the communicator of ", stream_.device(),
                    " got a tensor on ", tensor.device());
      TUGLINE_CHECK(tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(),
                    "a communicator got a tensor that is not contiguous, or has a lazy negation or "
                    "conjugation");
    }
    const c10::DeviceGuard guard(stream_.device());
    const c10::Stream callers = c10::cuda::getCurrentCUDAStream(stream_.device_index());
    // An output needs this too, because the caller's earlier kernels may still use its memory.
    inputs_ready_.record(callers);
    inputs_ready_.block(stream_);
    launch();
    outputs_ready_.record(stream_);
    outputs_ready_.block(callers);
  }

  c10::cuda::CUDAStream stream_;
  // A wait refers to the latest record before it, so one event serves all calls.
  c10::Event inputs_ready_{c10::kCUDA};
  c10::Event outputs_ready_{c10::kCUDA};
  NcclGroup group_;
};

}  // namespace

std::string new_nccl_id() {
  const ncclUniqueId id = NcclGroup::new_id();
  return {id.internal, sizeof(id.internal)};
}

std::unique_ptr<DeviceCommunicator> open_nccl(const std::string& id, int rank, int size,
                                              int device) {
  ncclUniqueId unique;
  TUGLINE_CHECK(id.size() == sizeof(unique), "an NCCL id of ", id.size(), " bytes");
  std::memcpy(unique.internal, id.data(), sizeof(unique));
  const auto index = static_cast<c10::DeviceIndex>(device);
  // The first tensor sets up torch's allocator and the device's context. That may wait for the
  // device, and so must not come between two calls.
  const at::Tensor first = at::empty({1}, c10::Device(c10::kCUDA, index));
  const c10::DeviceGuard guard(first.device());
  return std::make_unique<Nccl>(unique, rank, size, index);
}

}  // namespace tugline
