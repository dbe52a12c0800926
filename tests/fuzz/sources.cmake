# The targets, and what they share. tugline_tests compiles them too, so that the compiler's warnings
# and clang-tidy cover them without reading torch's headers once more.
set(fuzz_sources frames.cpp mutation.cpp bundles.cpp tensors.cpp text.cpp)
list(TRANSFORM fuzz_sources PREPEND ${CMAKE_CURRENT_LIST_DIR}/)

# The code that they test, which the fuzzer compiles again, instrumented.
set(fuzzed_sources
    runtime/data/cells.cpp
    runtime/data/dates.cpp
    runtime/data/keys.cpp
    runtime/data/lists.cpp
    runtime/data/numbers.cpp
    runtime/data/row_builder.cpp
    runtime/data/text_formats.cpp
    runtime/tensor/dtype.cpp
    runtime/tensor/tensor_meta.cpp
    runtime/tensor/layout.cpp
    runtime/tensor/copies.cpp
    runtime/tensor/bundle.cpp
    runtime/tensor/selected_rows.cpp
    runtime/transport/payload_pool.cpp
    runtime/transport/wire.cpp)
