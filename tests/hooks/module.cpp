// tugline_hooks gives tests and benchmarks what the shipped extension does not expose. Its types
// are in benchmarks/tugline_hooks.pyi.

#include "tests/hooks/module.h"

#include "python/bindings/errors.h"

PYBIND11_MODULE(tugline_hooks, module) {
  tugline::translate_errors();
  tugline::bind_freezing(module);
  tugline::bind_measuring(module);
}
