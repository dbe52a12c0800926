#include "runtime/kernels/parallel_matmul.h"

#include <ATen/native/CPUBlas.h>

#include <algorithm>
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

  void run(const Matmul& matmul) const {
    const int64_t blocks = rows.parts * columns.parts;
    if (blocks == 1) return kernel(matmul);
    parallel_for(blocks, [&](int64_t index) {
      const int64_t i = index % rows.parts;
      const int64_t j = index / rows.parts;
      kernel(matmul.part(rows.begin(i), rows.size(i), columns.begin(j), columns.size(j)));
    });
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

/// Multiplies panels of another width than our micro-kernels take, with oneDNN's.
void matmul_by_brgemm(const cpu::Matmul& m) {
  if (m.rows == 1) return cpu::kernels().matmul(m);
  const auto& weight = std::get<cpu::Panels>(m.right);
  for (int64_t done = 0; done < m.depth; done += cpu::kPackedBlockDepth) {
    for (int64_t column = 0; column < m.columns; column += weight.width) {
      at::native::cpublas::brgemm(m.rows, std::min(weight.width, m.columns - column),
                                  std::min(cpu::kPackedBlockDepth, m.depth - done),
                                  m.left.row_stride, weight.width, m.result.row_stride,
                                  done > 0 || m.epilogue.accumulates, m.left.data + done,
                                  weight.from(done, column).data, m.result.data + column, false);
    }
  }
  cpu::kernels().apply_epilogue(m.epilogue, m.result, m.rows, m.columns);
}

/// A packed weight needs no copy, so the blocks are small, which balances the threads.
MatmulGrid grid_for(const cpu::Matmul& m, cpu::Panels weight) {
  constexpr int64_t kRegisterRows = 6;
  constexpr int64_t kColumns = 384;
  const bool is_ours = weight.width == cpu::kernels().panel_width;
  // oneDNN does not prefetch the next panel, and needs more rows to make up for the wait.
  const int64_t max_rows = is_ours ? 72 : 528;
  const AxisSplit rows = split_every(cpu::even_part(m.rows, max_rows, kRegisterRows), m.rows);
  // The blocks are narrower where there would be too few of them.
  return {rows, split_every(rows.parts > 2 ? kColumns : kColumns / 2, m.columns),
          is_ours ? cpu::kernels().matmul : matmul_by_brgemm};
}

}  // namespace

void parallel_matmul(const cpu::Matmul& matmul) {
  std::visit([&](const auto& weight) { grid_for(matmul, weight).run(matmul); }, matmul.right);
}

void parallel_matmul(const cpu::HalfMatmul& matmul) {
  strided_grid(matmul, cpu::kernels().half_matmul).run(matmul);
}

}  // namespace tugline
