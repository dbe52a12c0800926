#pragma once

namespace torch {
class Library;
}

namespace tugline {

/// Defines the ops that the compiler's passes emit under "fast" numerics.
void define_fast_kernels(torch::Library& library);

}  // namespace tugline
