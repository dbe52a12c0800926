#pragma once

#include <memory>
#include <string>

#include "runtime/collective/communicator.h"
#include "runtime/tensor/bundle_fwd.h"

namespace tugline {

/// A communicator of tensors on one GPU. A call does not wait for the device: it takes effect after
/// what is on the caller's current stream, and before what is put there next. To overlap a transfer
/// with kernels, make one other stream current for all groups. To torch's allocator it is a kernel
/// of the current stream.
///
/// Sends meet receives in the order of the calls, and each holds up all behind it until they have
/// met. Two ranks that both send first are stuck: `launch_order` gives an order that is safe.
class DeviceCommunicator : public Communicator {
 public:
  /// Until it is connected, and all calls so far have taken effect. A failure leaves their outputs
  /// undefined, so nothing may be committed before this has returned.
  void wait() override = 0;
  /// On all ranks. Without it, the destructor aborts whatever has not arrived yet.
  virtual void close() = 0;
};

/// Rank 0 makes the id, and publishes it under `ring`.
std::string agree_on_nccl_id(Rendezvous& rendezvous, int ring, int rank, int device);

/// An NCCL group on the GPU of index `device`, whose id rank 0 publishes under `ring`. It returns
/// while the ranks connect, so that `interrupt` can end that too, and uses `rendezvous` no longer.
std::unique_ptr<DeviceCommunicator> connect_nccl(Rendezvous& rendezvous, int ring, int rank,
                                                 int size, int device);

/// The typed message for an id, where there is no rendezvous.
BundlePtr nccl_id_bundle(const std::string& id);
/// Throws a CONFIG error unless the bundle is such a message.
std::string nccl_id_of(const TensorBundle& bundle);

}  // namespace tugline
