#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/sparse/kernels.h"

#ifdef __CUDACC__
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#else
#include <numeric>
#endif

#ifdef __CUDA_ARCH__
#define TUGLINE_UNROLL _Pragma("unroll")
#else
#define TUGLINE_UNROLL
#endif

/// All that differs between the two builds of the kernels: nvcc's runs them on a device, and any
/// other compiler's runs them synchronously on the host. A kernel is a functor over an index.
namespace tugline::gpu {

/// Indices have 32 bits, since a device divides wider ones slowly.
inline uint32_t narrow(size_t count) {
  if (count < size_t{1} << 31) return static_cast<uint32_t>(count);
  throw std::invalid_argument("a sparse kernel was given " + std::to_string(count) +
                              " items, and takes fewer than 2^31; lower batch_size");
}

/// Memory for a sort or a scan.
struct Workspace {
  void* data;
  size_t bytes;
};

#ifdef __CUDACC__

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed to ") + doing + ": " +
                           cudaGetErrorString(status));
}

constexpr uint32_t kBlockThreads = 256;

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads) run_kernel(uint32_t count, Kernel kernel) {
  const uint32_t index = blockIdx.x * kBlockThreads + threadIdx.x;
  if (index < count) kernel(index);
}

template <class Kernel>
void launch(const Queue& queue, size_t count, const Kernel& kernel) {
  if (count == 0) return;
  const uint32_t blocks = (narrow(count) + kBlockThreads - 1) / kBlockThreads;
  run_kernel<<<blocks, kBlockThreads, 0, queue.stream>>>(narrow(count), kernel);
  check_cuda(cudaGetLastError(), "launch a sparse kernel");
}

inline void clear(const Queue& queue, void* data, size_t bytes) {
  if (bytes > 0) check_cuda(cudaMemsetAsync(data, 0, bytes, queue.stream), "clear memory");
}

/// A stable sort by the lowest `bits` of the keys.
inline void sort_pairs(const Queue& queue, Workspace space, const uint64_t* keys,
                       const uint32_t* values, uint32_t count, int bits, uint64_t* sorted_keys,
                       uint32_t* sorted_values) {
  if (count == 0) return;
  check_cuda(cub::DeviceRadixSort::SortPairs(space.data, space.bytes, keys, sorted_keys, values,
                                             sorted_values, count, 0, bits, queue.stream),
             "sort keys");
}

/// An inclusive scan.
inline void running_sums(const Queue& queue, Workspace space, const uint32_t* terms, uint32_t count,
                         uint32_t* sums) {
  if (count == 0) return;
  check_cuda(
      cub::DeviceScan::InclusiveSum(space.data, space.bytes, terms, sums, count, queue.stream),
      "sum counts");
}

inline size_t workspace_bytes(uint32_t count) {
  const uint64_t* const keys = nullptr;
  const uint32_t* const values = nullptr;
  uint64_t* const out_keys = nullptr;
  uint32_t* const out_values = nullptr;
  size_t sort = 0;
  size_t scan = 0;
  check_cuda(
      cub::DeviceRadixSort::SortPairs(nullptr, sort, keys, out_keys, values, out_values, count),
      "size a sort");
  check_cuda(cub::DeviceScan::InclusiveSum(nullptr, scan, values, out_values, count),
             "size a scan");
  return std::max(sort, scan);
}

#else

/// Goes up the even indices and down the odd ones, so that a kernel that relies on an order fails.
template <class Kernel>
void launch(const Queue& /*queue*/, size_t count, const Kernel& kernel) {
  const uint32_t end = narrow(count);
  for (uint32_t i = 0; i < end; ++i) kernel(2 * i < end ? 2 * i : 2 * (end - i) - 1);
}

inline void clear(const Queue& /*queue*/, void* data, size_t bytes) {
  if (bytes > 0) std::memset(data, 0, bytes);
}

inline void sort_pairs(const Queue& /*queue*/, Workspace space, const uint64_t* keys,
                       const uint32_t* values, uint32_t count, int bits, uint64_t* sorted_keys,
                       uint32_t* sorted_values) {
  auto* const order = static_cast<uint32_t*>(space.data);
  std::iota(order, order + count, 0);
  std::stable_sort(order, order + count, [=](uint32_t left, uint32_t right) {
    return keys[left] << (64 - bits) < keys[right] << (64 - bits);
  });
  for (uint32_t i = 0; i < count; ++i) {
    sorted_keys[i] = keys[order[i]];
    sorted_values[i] = values[order[i]];
  }
}

inline void running_sums(const Queue& /*queue*/, Workspace /*space*/, const uint32_t* terms,
                         uint32_t count, uint32_t* sums) {
  std::partial_sum(terms, terms + count, sums);
}

inline size_t workspace_bytes(uint32_t count) { return count * sizeof(uint32_t); }

#endif

}  // namespace tugline::gpu
