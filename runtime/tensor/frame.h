#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace tugline {

/// The temporaries and feeds of one scope of a running program, by variable index.
using Frame = std::vector<at::Tensor>;

/// The tensors that outlive a step, by name. Entries are never erased, so pointers stay valid.
using State = std::unordered_map<std::string, at::Tensor>;

/// Where a variable lives: at one fixed place, or at its index in every frame.
struct Slot {
  at::Tensor* fixed = nullptr;
  int index = 0;

  at::Tensor& in(Frame& frame) const { return fixed != nullptr ? *fixed : frame[index]; }
};

}  // namespace tugline
