#pragma once

#include <memory>

namespace tugline {

/// The tensors that go with a message; null for none. Actors treat them as opaque, and so compile
/// without torch's headers.
struct TensorBundle;
using BundlePtr = std::shared_ptr<TensorBundle>;

}  // namespace tugline
