#pragma once

#include <pybind11/pybind11.h>

namespace tugline {

/// Reads and copies the metadata of fake tensors, for tugline/_capture/inference_cache.py. From
/// Python, a tensor with symbolic sizes can be made only by deriving its layout again with sympy.
void bind_meta_tensors(pybind11::module_& module);

}  // namespace tugline
