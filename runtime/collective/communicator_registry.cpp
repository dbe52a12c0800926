#include "runtime/collective/communicator_registry.h"

#include <utility>

#include "runtime/base/error.h"
#include "runtime/collective/communicator.h"

namespace tugline {

CommunicatorRegistry::CommunicatorRegistry() = default;
CommunicatorRegistry::~CommunicatorRegistry() { interrupt(); }

Communicator& CommunicatorRegistry::add(int ring, std::unique_ptr<Communicator> communicator) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = communicators_.try_emplace(ring, std::move(communicator));
  if (!is_new) throw Error(pb::Failure::CONFIG, "ring ", ring, " has a communicator already");
  if (is_interrupted_) entry->second->interrupt();
  return *entry->second;
}

Communicator& CommunicatorRegistry::at(int ring) const {
  const std::lock_guard lock(mutex_);
  const auto entry = communicators_.find(ring);
  if (entry == communicators_.end())
    throw Error(pb::Failure::CONFIG, "this rank is in no ring with the id ", ring);
  return *entry->second;
}

void CommunicatorRegistry::interrupt() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_interrupted_, true)) return;
  for (const auto& [ring, communicator] : communicators_) communicator->interrupt();
}

}  // namespace tugline
