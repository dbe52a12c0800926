#include "runtime/kernels/parallel_matmul.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <concepts>
#include <variant>

#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

/// Divides the rows or the columns of the result into `parts` ranges of whole units.
struct AxisSplit {
  int64_t unit;
  int64_t units;
  int64_t parts;

  int64_t begin(int64_t part) const { return units * part / parts * unit; }
  int64_t size(int64_t part) const { return begin(part + 1) - begin(part); }
};

AxisSplit split_every(int64_t unit, int64_t size) {
  return {unit, cpu::ceil_div(size, unit), cpu::ceil_div(size, unit)};
}

/// The blocks of the result, each of which one thread computes with `kernel`.
template <class Matmul>
struct GridOf {
  AxisSplit rows;
  AxisSplit columns;
  void (*kernel)(const Matmul&);

  int64_t blocks() const { return rows.parts * columns.parts; }

  void run_block(const Matmul& matmul, int64_t index) const {
    const int64_t i = index % rows.parts;
    const int64_t j = index / rows.parts;
    kernel(matmul.part(rows.begin(i), rows.size(i), columns.begin(j), columns.size(j)));
  }

  /// Each block is computed for all the matmuls, in order.
  void run(const std::same_as<Matmul> auto&... matmuls) const {
    if (blocks() == 1) return (kernel(matmuls), ...);
    parallel_for(blocks(), [&](int64_t index) { (run_block(matmuls, index), ...); });
  }
};
using MatmulGrid = GridOf<cpu::Matmul>;

/// Each block copies the weight that it reads, so there is one for each thread, on the longer side.
template <class Matmul>
GridOf<Matmul> strided_grid(const Matmul& m, void (*kernel)(const Matmul&)) {
  constexpr int64_t kUnit = 32;
  AxisSplit longer = split_every(kUnit, std::max(m.rows, m.columns));
  const int64_t shorter = std::min(m.rows, m.columns);
  longer.parts = useful_threads(longer.units, shorter * m.depth * kUnit / 16);
  const AxisSplit whole{shorter, 1, 1};
  const bool by_rows = m.rows > m.columns;
  return {by_rows ? longer : whole, by_rows ? whole : longer, kernel};
}

MatmulGrid grid_for(const cpu::Matmul& m, cpu::Matrix /*weight*/) {
  return strided_grid(m, cpu::kernels().matmul);
}

/// The threads get equally many blocks. Each is small enough for its result to stay in the cache,
/// and for a thread that is held up to delay the others little.
MatmulGrid grid_for(const cpu::Matmul& m, cpu::Panels weight) {
  constexpr int64_t kRegisterRows = 12;
  constexpr int64_t kMostRows = 264;
  constexpr int64_t kResultFloats = int64_t{96} << 10;
  constexpr int64_t kWeightBytes = int64_t{2} << 20;
  AxisSplit rows = split_every(cpu::even_part(m.rows, kMostRows, kRegisterRows), m.rows);
  AxisSplit columns = split_every(weight.width, m.columns);
  const int64_t panel_cost = m.depth * weight.width;
  const int64_t threads = useful_threads(columns.units * m.rows, panel_cost);
  const int64_t parts =
      std::max(cpu::ceil_div(std::min(m.rows, rows.unit) * m.columns, kResultFloats),
               cpu::ceil_div(columns.units * weight.panel_bytes(), kWeightBytes));
  columns.parts = std::min(columns.units, cpu::ceil_div(parts, threads) * threads);
  if (rows.parts * columns.parts < threads) {
    const int64_t height = cpu::ceil_div(m.rows, cpu::ceil_div(threads, columns.parts));
    rows = split_every(cpu::even_part(m.rows, height, kRegisterRows), m.rows);
  }
  return {rows, columns, cpu::kernels().matmul};
}

}  // namespace

void parallel_matmul(const cpu::Matmul& matmul) {
  std::visit([&](const auto& weight) { grid_for(matmul, weight).run(matmul); }, matmul.right);
}

void parallel_matmul(const cpu::Matmul& first, const cpu::Matmul& second) {
  std::visit([&](const auto& weight) { grid_for(first, weight).run(first, second); }, first.right);
}

void parallel_matmuls(std::span<const cpu::Matmul> matmuls) {
  c10::SmallVector<MatmulGrid, 3> grids;
  int64_t blocks = 0;
  for (const cpu::Matmul& m : matmuls) {
    grids.push_back(std::visit([&](const auto& weight) { return grid_for(m, weight); }, m.right));
    blocks += grids.back().blocks();
  }
  parallel_for(blocks, [&](int64_t index) {
    size_t i = 0;
    while (index >= grids[i].blocks()) index -= grids[i++].blocks();
    grids[i].run_block(matmuls[i], index);
  });
}

void parallel_matmul(const cpu::HalfMatmul& matmul) {
  strided_grid(matmul, cpu::kernels().half_matmul).run(matmul);
}

}  // namespace tugline
