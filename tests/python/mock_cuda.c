// Makes torch believe in one H100, whose kernels do nothing. Preloaded, it lets a machine without a
// GPU see what torch dispatches for CUDA. Device memory is the host's, and copies are real.
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>

enum { kMajor = 9, kVersion = 13020, kProcessors = 132 };
static const size_t kMemory = (size_t)80 << 30;

#define ANSWERS(name, type, value) \
  cudaError_t name(type* answer) { \
    *answer = value;               \
    return cudaSuccess;            \
  }
ANSWERS(cudaGetDeviceCount, int, 1)
ANSWERS(cudaGetDevice, int, 0)
ANSWERS(cudaDriverGetVersion, int, kVersion)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){.name = "mock",
                                        .major = kMajor,
                                        .totalGlobalMem = kMemory,
                                        .multiProcessorCount = kProcessors,
                                        .warpSize = 32,
                                        .maxThreadsPerBlock = 1024,
                                        .maxThreadsPerMultiProcessor = 2048,
                                        .maxThreadsDim = {1024, 1024, 64},
                                        .maxGridSize = {0x7fffffff, 65535, 65535},
                                        .sharedMemPerBlock = 48 << 10,
                                        .sharedMemPerBlockOptin = 227 << 10};
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t size) {
  const size_t alignment = 512;
  *memory = (void*)(((size_t)calloc(size + alignment, 1) + alignment) & -alignment);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned flags) {
  return cudaMalloc(memory, size);
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  memmove(target, source, size);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

// The driver.
int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDeviceGetCount(int* count) { return cudaGetDeviceCount(count); }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? kMajor : 0;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *is_active = 1;
  return 0;
}

// Under another name in C, because the header has declared most with their arguments.
#define SUCCEEDS(name)                  \
  int mock_##name(void) __asm__(#name); \
  int mock_##name(void) { return 0; }
SUCCEEDS(cuInit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(__cudaLaunchKernel)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(cudaLaunchKernel)
SUCCEEDS(cudaDeviceGetStreamPriorityRange)
SUCCEEDS(cudaDeviceSynchronize)
SUCCEEDS(cudaEventCreateWithFlags)
SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaFree)
SUCCEEDS(cudaFreeHost)
SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaMemsetAsync)
SUCCEEDS(cudaSetDevice)
SUCCEEDS(cudaStreamCreateWithPriority)
SUCCEEDS(cudaStreamGetCaptureInfo)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent)
