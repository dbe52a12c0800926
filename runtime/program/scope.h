#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "messages/program.pb.h"
#include "runtime/base/forks.h"
#include "runtime/exec/seeded_random.h"

namespace tugline {

using NamedTensors = std::map<std::string, at::Tensor>;

/// Tensors by name, as users hold them between runs. What a scope lacks, it looks up in its parent.
/// Any thread may call it, but only one run at a time may use its tensors.
class Scope {
 public:
  explicit Scope(std::shared_ptr<const Scope> parent = nullptr) : parent_(std::move(parent)) {}

  /// Returns the tensor itself, not a copy. It is undefined if there is none.
  at::Tensor find(const std::string& name) const;
  /// The names in this scope, with synonyms and without the parent's.
  std::vector<std::string> names() const;

  /// Stores a copy of `value`, in the existing tensor if that has the same dtype and sizes.
  void set(const std::string& name, const at::Tensor& value);
  /// Stores the tensor itself, without a copy.
  void adopt(const std::string& name, at::Tensor tensor);
  void add_synonym(const pb::Synonym& synonym);

  /// Returns the tensor that ops use for a state variable. It moves that to `device`, and makes a
  /// gradient or optimiser state that is missing. Throws a CONFIG error for other state that is
  /// missing or does not fit.
  at::Tensor state_for(const pb::Variable& variable, c10::Device device = c10::kCPU);

  /// The random stream of the programs with that seed that run in this scope.
  RandomStream& random(uint64_t seed);

 private:
  const std::string& resolved(const std::string& name) const;

  std::shared_ptr<const Scope> parent_;
  mutable ForkSafeMutex<std::recursive_mutex> mutex_;
  NamedTensors tensors_;
  std::map<std::string, std::string> synonyms_;
  std::map<uint64_t, RandomStream> streams_;
};

}  // namespace tugline
