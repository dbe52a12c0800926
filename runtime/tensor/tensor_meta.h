#pragma once

#include <ATen/core/Tensor.h>

#include "messages/tensor.pb.h"

namespace tugline {

inline constexpr int64_t kNcclIdBytes = 128;

/// Throws a CONFIG error that says what was expected, unless the tensor matches `meta`.
void check_meta(const pb::TensorMeta& meta, const at::Tensor& tensor);

}  // namespace tugline
