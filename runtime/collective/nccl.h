#pragma once

#include <memory>
#include <string>

#include "runtime/collective/communicator.h"

namespace tugline {

/// A communicator for tensors on one GPU. Calls are asynchronous and ordered on the caller's
/// current stream. To overlap a transfer with kernels, make one other stream current for all
/// groups. torch's allocator sees a call as a kernel on the current stream.
///
/// Sends match receives in call order, and each blocks the work behind it until it is matched. Two
/// ranks that both send first deadlock: `launch_order` gives a safe order.
class DeviceCommunicator : public Communicator {
 public:
  /// Waits until the group is connected and all calls so far have completed. A failure leaves their
  /// outputs undefined, so nothing may be committed before this returns.
  void wait() override = 0;
  /// All ranks must call this. Without it, the destructor aborts any transfers still in flight.
  virtual void close() = 0;
};

/// Rank 0 makes the id, and publishes it under `ring`.
std::string agree_on_nccl_id(Rendezvous& rendezvous, int ring, int rank, int device);

/// Opens an NCCL group on GPU `device`, whose id rank 0 publishes under `ring`. It returns, done
/// with `rendezvous`, while the ranks still connect, so that `interrupt` can abort that too.
std::unique_ptr<DeviceCommunicator> connect_nccl(Rendezvous& rendezvous, int ring, int rank,
                                                 int size, int device);

}  // namespace tugline
