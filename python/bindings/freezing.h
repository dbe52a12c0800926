#pragma once

#include "python/bindings/module.h"

namespace tugline {

/// `FrozenPrograms`, which shows what freezing makes of programs, and runs them in this thread.
void bind_freezing(py::module_& module);

}  // namespace tugline
