#pragma once

#include "python/bindings/module.h"

namespace tugline {

void bind_freezing(py::module_& module);
void bind_measuring(py::module_& module);

}  // namespace tugline
