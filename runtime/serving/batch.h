#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "messages/batch.pb.h"

namespace tugline {

/// One trip through all stages, on the way there or back.
struct Batch {
  pb::BatchHeader header;
  std::vector<at::Tensor> tensors = {};
};

/// Whether the member's fetches go back to rank 0.
inline bool returns_tensors(const pb::BatchMember& member) {
  return member.count() == 0 && !member.has_sampling();
}

}  // namespace tugline
