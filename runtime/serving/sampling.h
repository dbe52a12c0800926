#pragma once

#include <ATen/core/Tensor.h>

#include "messages/serving.pb.h"

namespace tugline {

/// Samples from the last row of `logits`. Otherwise the result depends only on `sampling` and on
/// `index`, the token's place in its sequence.
int64_t choose_token(const at::Tensor& logits, const pb::Sampling& sampling, uint64_t index);

}  // namespace tugline
