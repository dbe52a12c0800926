#pragma once

#include <cstdint>

/// The sizes up to which our kernels beat libtorch's. The compiler applies them to static sizes. A
/// kernel applies them again, since a dynamic size is known only to it.
namespace tugline {

/// Beyond this, a block's scores outgrow the cache, and libtorch's online softmax is faster.
inline constexpr int64_t kMostKeys = 512;
/// Beyond this, libtorch's vector loops and threads are worth their set-up time.
inline constexpr int64_t kMostSquaredErrors = 8192;

/// Returns how many of `rows` rows of logits `head_loss` computes at a time. Each chunk reads the
/// weight twice and rewrites its gradient, so with fewer rows the matmuls would wait for memory.
/// A wide head can afford more, since its weight is larger than the chunk.
constexpr int64_t head_chunk_rows(int64_t rows, int64_t width, bool on_gpu) {
  const int64_t most = on_gpu ? 2048 : width >= 512 ? 512 : 256;
  const int64_t chunks = rows > most ? (rows + most - 1) / most : 1;
  return (rows + chunks - 1) / chunks;
}

}  // namespace tugline
