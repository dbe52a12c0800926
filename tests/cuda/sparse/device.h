#pragma once

#include <cstdio>
#include <new>

#include "cuda/sparse/launch.h"

/// What the checks ask of a device, in the kernels' two forms.
namespace tugline::gpu::checks {

inline CUstream_st* stream = nullptr;

#ifdef __CUDACC__

constexpr bool kOnGpu = true;

/// Null if there is one, or if CUDA fails for another reason, which must not pass for a skip.
inline const char* why_no_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  const bool is_missing = status == cudaErrorNoDevice || status == cudaErrorInsufficientDriver ||
                          status == cudaErrorStubLibrary;
  return is_missing ? cudaGetErrorString(status) : nullptr;
}

inline void open_device() {
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, 0), "describe the device");
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "make a stream");
  std::printf("device: %s\n", properties.name);
}

inline void* allocate(size_t bytes) {
  void* data = nullptr;
  check_cuda(cudaMalloc(&data, bytes), "allocate");
  return data;
}
inline void release(void* data) { cudaFree(data); }
inline void drain() { check_cuda(cudaStreamSynchronize(stream), "run the stream"); }
inline void copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy");
}

/// Calls `use(replay)`, where `replay` runs what `work` enqueues, as a CUDA graph.
template <class Work, class Use>
void with_recording(const Work& work, const Use& use) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "begin a capture");
  try {
    work();
  } catch (...) {
    cudaStreamEndCapture(stream, &graph);
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream, &graph), "end a capture");
  check_cuda(cudaGraphInstantiateWithFlags(&runnable, graph, 0), "prepare a graph");
  use([&] { check_cuda(cudaGraphLaunch(runnable, stream), "launch a graph"); });
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
}

#else

constexpr bool kOnGpu = false;

inline const char* why_no_device() { return nullptr; }
inline void open_device() { std::printf("device: none; the kernels run on the host\n"); }
inline void* allocate(size_t bytes) { return operator new(bytes, std::align_val_t{256}); }
inline void release(void* data) { operator delete(data, std::align_val_t{256}); }
inline void drain() {}
inline void copy(void* to, const void* from, size_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

template <class Work, class Use>
void with_recording(const Work& work, const Use& use) {
  use(work);
}

#endif

}  // namespace tugline::gpu::checks
