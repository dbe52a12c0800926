#include <ATen/detail/CUDAHooksInterface.h>

#include "cuda/nccl/communicator.h"
#include "runtime/device/cuda_library.h"

extern "C" const tugline::CudaLibrary* tugline_cuda_library() {
  static constexpr tugline::CudaLibrary kLibrary{
      .torch_has_found_cuda = [] { return at::detail::getCUDAHooks().isBuilt(); },
      .new_nccl_id = tugline::new_nccl_id,
      .open_nccl = tugline::open_nccl};
  return &kLibrary;
}
