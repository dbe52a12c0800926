#pragma once

namespace torch {
class Library;
}

namespace tugline {

/// The operators that the passes of runtime/fast write.
void define_fast_kernels(torch::Library& library);

}  // namespace tugline
