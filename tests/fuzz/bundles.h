#pragma once

#include <string>
#include <vector>

#include "runtime/tensor/bundle.h"

namespace tugline::fuzz {

/// Small bundles of every kind that can be sent.
std::vector<TensorBundle> sample_bundles();

/// Equal for bundles that hold the same, wherever it lies. It reads all that the tensors reach.
std::string contents_of(const TensorBundle& bundle);

}  // namespace tugline::fuzz
