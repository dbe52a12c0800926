#pragma once

#include <memory>
#include <vector>

#include "runtime/exec/executor.h"

namespace tugline {

/// A program that has no state, ready to be run on the caller's thread.
class Function {
 public:
  /// `device` is a CUDA GPU only if the program was captured for one.
  Function(const pb::Program& program, c10::Device device);

  /// Returns the fetches, on the host.
  std::vector<at::Tensor> run(const std::vector<at::Tensor>& feeds, const RandomStream& random);

 private:
  c10::Device device_;
  State state_;
  std::unique_ptr<Executor> executor_;
};

}  // namespace tugline
