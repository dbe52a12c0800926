# The same kernels and cases, compiled for the host. A source has one language in each folder.
add_executable(sparse_kernels_on_host check.cu)
set_source_files_properties(check.cu PROPERTIES LANGUAGE CXX)
# Without fused multiply-adds, they round as on a GPU.
target_compile_options(sparse_kernels_on_host PRIVATE -O1 -ffp-contract=off)
add_test(NAME sparse_kernels_on_host COMMAND sparse_kernels_on_host)
