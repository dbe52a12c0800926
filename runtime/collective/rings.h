#pragma once

#include <map>
#include <memory>
#include <mutex>

namespace tugline {

class Communicator;

/// A rank's communicators by ring id, which it owns. Any thread may call it.
class Rings {
 public:
  Rings();
  Rings(const Rings&) = delete;
  Rings& operator=(const Rings&) = delete;
  /// Interrupts all before it destroys any: the end of one may wait for the kernels of another.
  ~Rings();

  /// These throw CONFIG errors, for an id that is taken and for one that is not.
  Communicator& add(int ring, std::unique_ptr<Communicator> communicator);
  Communicator& at(int ring) const;

  /// For when a node is lost. It also holds for those that are added later.
  void interrupt();

 private:
  mutable std::mutex mutex_;
  std::map<int, std::unique_ptr<Communicator>> communicators_;
  bool is_interrupted_ = false;
};

}  // namespace tugline
