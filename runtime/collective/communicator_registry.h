#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace tugline {

class Communicator;

/// Owns a rank's communicators, by ring id (PaddlePaddle's group id). Any thread may call it.
class CommunicatorRegistry {
 public:
  CommunicatorRegistry();
  CommunicatorRegistry(const CommunicatorRegistry&) = delete;
  CommunicatorRegistry& operator=(const CommunicatorRegistry&) = delete;
  /// Interrupts all before it destroys any, since destroying one may wait for another's kernels.
  ~CommunicatorRegistry();

  /// `add` throws a CONFIG error for an id that is taken, and `at` for an unknown one.
  Communicator& add(int ring, std::unique_ptr<Communicator> communicator);
  Communicator& at(int ring) const;

  /// Call this when a node is lost. Communicators that are added later are interrupted too.
  void interrupt();

 private:
  mutable std::mutex mutex_;
  std::map<int, std::unique_ptr<Communicator>> communicators_;
  bool is_interrupted_ = false;
};

}  // namespace tugline
