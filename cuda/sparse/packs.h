#pragma once

#include <type_traits>

#include "cuda/sparse/launch.h"

/// Coalesced, vectorised memory access: neighbouring threads take neighbouring packs of a row.
namespace tugline::gpu {

/// Floats that move in one access.
template <int kFloats>
struct alignas(kFloats * sizeof(float)) Pack {
  float at[kFloats];
};

template <int kFloats>
TUGLINE_HOST_DEVICE void load_pack(const float* from, float* to) {
  const auto pack = *reinterpret_cast<const Pack<kFloats>*>(from);
  TUGLINE_UNROLL
  for (int i = 0; i < kFloats; ++i) to[i] = pack.at[i];
}

template <int kFloats>
TUGLINE_HOST_DEVICE void store_pack(const float* from, float* to) {
  Pack<kFloats> pack;
  TUGLINE_UNROLL
  for (int i = 0; i < kFloats; ++i) pack.at[i] = from[i];
  *reinterpret_cast<Pack<kFloats>*>(to) = pack;
}

inline bool fits_wide_packs(int floats) { return floats % 4 == 0; }
inline bool fits_wide_packs(const float* data) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(Pack<4>) == 0;
}

/// Calls `work(floats)` with a constant: 4 if all the widths and arrays allow it, or else 1.
template <class Work, class... Limits>
void with_pack(const Work& work, Limits... limits) {
  if ((fits_wide_packs(limits) && ...)) return work(std::integral_constant<int, 4>());
  work(std::integral_constant<int, 1>());
}

/// Where a thread's pack starts.
struct Cell {
  uint32_t line;
  uint32_t column;
};

template <int kFloats = 1>
TUGLINE_HOST_DEVICE Cell cell_of(uint32_t index, int width) {
  const uint32_t packs = width / kFloats;
  return {index / packs, index % packs * kFloats};
}

/// Runs a kernel over the packs of scattered rows. A thread reads the indices of several, then
/// those packs, and only then uses any, since it takes many loads in flight to fill the bus.
template <class Kernel>
struct OverRows {
  static constexpr uint32_t kInFlight = Kernel::kPack == 1 ? 4 : 2;

  Kernel kernel;
  const uint32_t* indices;
  int width;
  uint32_t packs;
  uint32_t threads;

  TUGLINE_HOST_DEVICE void operator()(uint32_t thread) const {
    Cell cells[kInFlight];
    uint32_t rows[kInFlight];
    typename Kernel::Loaded loaded[kInFlight] = {};
    TUGLINE_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) {
      cells[i] = cell_of<Kernel::kPack>(thread + i * threads, width);
      rows[i] = thread + i * threads < packs ? indices[cells[i].line] : kNoRow;
    }
    TUGLINE_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) {
      if (rows[i] != kNoRow) kernel.load(cells[i], rows[i], loaded[i]);
    }
    TUGLINE_UNROLL
    for (uint32_t i = 0; i < kInFlight; ++i) {
      if (thread + i * threads < packs) kernel.finish(cells[i], rows[i], loaded[i]);
    }
  }
};

template <class Kernel>
void launch_over_rows(const Queue& queue, const uint32_t* indices, size_t count, int width,
                      const Kernel& kernel) {
  constexpr uint32_t kWarp = 32;
  constexpr uint32_t kForAWarp = kWarp * OverRows<Kernel>::kInFlight;
  const uint32_t packs = narrow(count * (width / Kernel::kPack));
  const uint32_t threads = (packs + kForAWarp - 1) / kForAWarp * kWarp;
  launch(queue, threads, OverRows<Kernel>{kernel, indices, width, packs, threads});
}

}  // namespace tugline::gpu
