// tugline_hooks shows tests and benchmarks what the shipped extension keeps to itself. Its types are
// in benchmarks/tugline_hooks.pyi.

#include "tests/hooks/module.h"

#include "python/bindings/errors.h"

PYBIND11_MODULE(tugline_hooks, module) {
  tugline::translate_errors();
  tugline::bind_freezing(module);
  tugline::bind_measuring(module);
}
