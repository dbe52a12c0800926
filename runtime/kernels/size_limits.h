#pragma once

#include <cstdint>

/// The sizes up to which our kernels beat libtorch's. The compiler applies them to static sizes. A
/// kernel applies them again, since a dynamic size is known only to it.
namespace tugline {

/// Beyond this, a block's scores outgrow the cache, and libtorch's online softmax is faster.
inline constexpr int64_t kMostKeys = 512;
/// Beyond this, libtorch's vector loops and threads are worth their set-up time.
inline constexpr int64_t kMostSquaredErrors = 8192;

}  // namespace tugline
