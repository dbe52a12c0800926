#include "runtime/ctr/worker_gpu.h"

#include <ATen/ops/empty.h>

#include "runtime/base/error.h"
#include "runtime/collective/group_ranks.h"
#include "runtime/collective/nccl_sockets.h"
#include "runtime/ctr/sparse_operators.h"
#include "runtime/tensor/bundle.h"

namespace tugline {
namespace {

/// How a helper finds its worker: by the group's name and the worker's index.
struct OpenGpus {
  std::mutex mutex;
  std::map<std::pair<std::string, int>, std::weak_ptr<WorkerGpu>> by_worker;
};

OpenGpus& open_gpus() {
  static OpenGpus gpus;
  return gpus;
}

}  // namespace

pb::Addressee helper_of(const pb::TrainerOptions& options, int worker, WorkerHelper helper) {
  pb::Addressee to;
  to.set_kind(pb::Addressee::DEVICE_WORKER);
  to.set_rank(options.worker_ranks(worker));
  to.set_id(static_cast<int>(helper) * options.worker_ranks_size() + worker);
  return to;
}

std::shared_ptr<WorkerGpu> WorkerGpu::open(const pb::DenseRequest::Open& setup) {
  const int first = setup.options().first_gpu();
  const int place = setup.options().worker_places(setup.index());
  auto gpu = std::make_shared<WorkerGpu>((first + place) % require_gpu(first).count());
  auto& [mutex, by_worker] = open_gpus();
  const std::scoped_lock lock(mutex);
  std::erase_if(by_worker, [](const auto& entry) { return entry.second.expired(); });
  by_worker[{setup.group(), setup.index()}] = gpu;
  return gpu;
}

std::shared_ptr<WorkerGpu> WorkerGpu::find(const pb::DenseRequest::Help& request) {
  auto& [mutex, by_worker] = open_gpus();
  const std::scoped_lock lock(mutex);
  std::shared_ptr<WorkerGpu> gpu = by_worker[{request.group(), request.worker()}].lock();
  TUGLINE_CHECK(gpu != nullptr, "a letter is for the helper of a worker that is not open");
  return gpu;
}

std::shared_ptr<Communicator> WorkerGpu::connect(Rendezvous& rendezvous,
                                                 const CollectiveTransport& transport) {
  const pb::Connect& plan = transport.plan;
  const int index = static_cast<uint8_t>(gpu().device().index());
  if (nccl_would_bypass_tls(plan, worker_ranks(plan)) ||
      !prepare_nccl(rendezvous, transport, plan.workers(), index)) {
    return nullptr;
  }
  std::shared_ptr<DeviceCommunicator> nccl =
      connect_nccl(rendezvous, 0, plan.rank(), plan.workers(), index);
  const std::scoped_lock lock(mutex_);
  return nccl_ = std::move(nccl);
}

void WorkerGpu::abort() {
  const std::scoped_lock lock(mutex_);
  if (nccl_) nccl_->interrupt();
}

void WorkerGpu::wait(const std::atomic<bool>& stop) const {
  if (nccl_) nccl_->wait();
  gpu().wait(stop);
}

void WorkerGpu::stage(uint64_t number, const BundlePtr& bundle) {
  // Not the worker's streams, which may be recording a graph.
  if (!stagers_) stagers_.emplace(own_->device().index());
  const Gpu& gpu = *stagers_;
  Arrival arrival{{bundle, view_of_pass(*bundle), {}}, c10::Event(gpu.device().type())};
  const std::vector<at::Tensor> arrays = gpu.upload(bundle->tensors, own_->compute_stream());
  size_t next = 0;
  arrival.pass.device.for_each([&](at::Tensor& array) { array = arrays.at(next++); });
  arrival.done.record(gpu.transfer_stream());
  const std::scoped_lock lock(mutex_);
  arrivals_.emplace(number, std::move(arrival));
}

WorkerGpu::~WorkerGpu() {
  // A `Gpu` that ends resets the thread's device and stream, and this guard puts them back.
  const c10::StreamGuard guard(own_->compute_stream());
  stagers_.reset();
  own_.reset();
}

pb::GpuReport WorkerGpu::report() const {
  pb::GpuReport report;
  report.set_index(gpu().device().index());
  report.set_identity(gpu().library().identity(report.index()));
  report.set_free_bytes(call_sparse("free_bytes", {gpu().device()}).toInt());
  return report;
}

StagedPass WorkerGpu::take(uint64_t number) {
  std::unique_lock lock(mutex_);
  Arrival arrival = std::move(arrivals_.at(number));
  arrivals_.erase(arrivals_.begin(), arrivals_.upper_bound(number));
  lock.unlock();
  arrival.done.block(gpu().compute_stream());
  return std::move(arrival.pass);
}

at::Tensor WorkerGpu::download(const at::Tensor& tensor) const {
  if (!tensor.defined()) return tensor;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  const at::Tensor bytes = gpu().download(tensor.contiguous().view(-1).view(at::kByte)).bytes;
  return bytes.view(tensor.scalar_type()).view(tensor.sizes());
}

}  // namespace tugline
