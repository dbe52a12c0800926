#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "messages/ctr.pb.h"
#include "runtime/collective/nccl.h"
#include "runtime/ctr/worker_pass.h"
#include "runtime/device/gpu.h"

namespace tugline {

struct CollectiveTransport;

template <class T>
using ArrayOnGpu = at::Tensor;

/// A worker's part of a pass, on the host and on its GPU.
struct StagedPass {
  /// `host` points into it.
  BundlePtr bundle;
  WorkerPassView host;
  BasicWorkerPass<ArrayOnGpu> device;
};

/// The residents beside a worker. The stager may wait for the GPU, and the stopper never does.
enum class WorkerHelper : uint8_t { kStager = 1, kStopper = 2 };
pb::Addressee helper_of(const pb::TrainerOptions& options, int worker, WorkerHelper helper);

/// The GPU of one worker, whose thread opens it. While that thread runs a pass, another of its
/// process stages the next: it copies it through pinned memory, on a stream of its own.
class WorkerGpu {
 public:
  /// Throws as `require_gpu` does.
  static std::shared_ptr<WorkerGpu> open(const pb::DenseRequest::Open& setup);
  /// For a helper of that worker.
  static std::shared_ptr<WorkerGpu> find(const pb::DenseRequest::Help& request);

  explicit WorkerGpu(int index) : own_(std::in_place, index) {}
  WorkerGpu(const WorkerGpu&) = delete;
  WorkerGpu& operator=(const WorkerGpu&) = delete;
  /// On any thread.
  ~WorkerGpu();

  const Gpu& gpu() const { return *own_; }
  pb::GpuReport report() const;

  /// An NCCL group of all workers, which is still connecting. Null unless they have a GPU each,
  /// and `tls` allows it.
  std::shared_ptr<Communicator> connect(Rendezvous& rendezvous,
                                        const CollectiveTransport& transport);
  /// From any thread, interrupts that group.
  void abort();
  /// Until all that is enqueued has run. Throws if a transfer has failed, and so left garbage.
  void wait(const std::atomic<bool>& stop) const;

  /// On the stager's thread. It does not wait for the copy.
  void stage(uint64_t number, const BundlePtr& bundle);
  /// The compute stream waits for its copy. Earlier passes, which never ran, are dropped.
  StagedPass take(uint64_t number);

  /// A copy in pinned memory, which holds its values after the next `wait`.
  at::Tensor download(const at::Tensor& tensor) const;

 private:
  struct Arrival {
    StagedPass pass;
    c10::Event done;
  };

  std::optional<Gpu> own_;
  std::optional<Gpu> stagers_;
  std::mutex mutex_;
  std::shared_ptr<DeviceCommunicator> nccl_;
  std::map<uint64_t, Arrival> arrivals_;
};

}  // namespace tugline
