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

  /// The tensor itself, not a copy. Undefined if there is none.
  at::Tensor find(const std::string& name) const;
  /// Its own, with synonyms.
  std::vector<std::string> names() const;

  /// Copies `value`: into the tensor of that name, if that has its dtype and sizes.
  void set(const std::string& name, const at::Tensor& value);
  /// Keeps the tensor itself.
  void adopt(const std::string& name, at::Tensor tensor);
  void add_synonym(const pb::Synonym& synonym);

  /// The tensor that ops use for a piece of state. It moves that to `device`, and makes a gradient
  /// or optimiser state that is missing. Throws a CONFIG error for other state that is missing or
  /// does not fit.
  at::Tensor state_for(const pb::Variable& variable, c10::Device device = c10::kCPU);

  /// Of the programs that have run in this scope, by their seed.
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
