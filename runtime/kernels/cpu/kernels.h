#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

/// The float32 loops of "fast" numerics, for one thread. They know nothing of tensors. Each is
/// written once, in the compiler's portable vectors, and compiled for several widths.
namespace tugline::vector {

template <class Number>
struct MatrixOf {
  Number* data;
  int64_t row_stride;
  int64_t column_stride;

  MatrixOf from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  MatrixOf transposed() const { return {data, column_stride, row_stride}; }
  Number* row(int64_t index) const { return data + index * row_stride; }
};
using Matrix = MatrixOf<const float>;
/// Its column stride is 1.
using Result = MatrixOf<float>;

/// `result = left @ right`, plus the bias if there is one, or else plus `result` if it `adds`.
/// No size is 0.
struct Multiplication {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  Matrix left;
  Matrix right;
  Result result;
  bool adds = false;
  const float* bias = nullptr;

  /// What makes at most so many rows and columns of the result, from these on.
  Multiplication part(int64_t row, int64_t height, int64_t column, int64_t width) const {
    return {std::min(height, rows - row),
            depth,
            std::min(width, columns - column),
            left.from(row, 0),
            right.from(0, column),
            result.from(row, column),
            adds,
            bias != nullptr ? bias + column : nullptr};
  }
};

/// One head of scaled dot-product attention. All rows are dense, and no size is 0.
struct Head {
  int64_t queries;
  int64_t keys;
  int64_t width;
  float scale;
  bool is_causal;
  Matrix query;
  Matrix key;
  Matrix value;
  /// Added to the scores, unless its data is null.
  Matrix mask;
  /// The forward pass writes these two, and the backward pass reads them.
  Result output;
  Result log_sums;
};

struct HeadGradients {
  Matrix output;
  Result query;
  Result key;
  Result value;
};

/// What an elementwise instruction does with its one or two operands. A gradient takes that of the
/// result first, and then the function's argument.
enum class Operation : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kRelu,
  kReluGradient,
  kTanh,
  kSigmoid,
  kGelu,
  kGeluGradient,
  kTanhGelu,
  kTanhGeluGradient,
};

/// Runs of `size` floats that lie `stride` apart.
struct Planes {
  int64_t first;
  int64_t count;
  int64_t size;
  int64_t stride;
};

struct Moments {
  double sum;
  double products;
};

/// `(x - centre) * x_factor + y * y_factor + offset`
struct Mixture {
  const float* x;
  float centre;
  float x_factor;
  const float* y;
  float y_factor;
  float offset;
};

struct Kernels {
  int64_t lanes;
  void (*multiply)(const Multiplication& product);
  void (*attend)(const Head& head);
  void (*attend_backward)(const Head& head, const HeadGradients& gradients);
  void (*apply)(Operation operation, const float* a, const float* b, float* result, int64_t count);
  /// `sums[column] +=` each row, which is dense.
  void (*add_rows)(Matrix matrix, int64_t rows, int64_t columns, float* sums);
  /// It passes over a NaN.
  float (*maximum)(const float* x, int64_t count);
  /// Returns the sum of `exp(x - shift)`. Unless `result` is null, it gets those times `factor`.
  float (*exponentiate)(const float* x, int64_t count, float shift, float factor, float* result);
  /// The sums of `a - a_centre`, and of its products with `b - b_centre`.
  Moments (*moments)(const Planes& planes, const float* a, float a_centre, const float* b,
                     float b_centre);
  void (*mix)(const Planes& planes, const Mixture& mixture, float* result);
  /// For each of `count` places, the greatest of the pixels at those offsets from it, and that
  /// offset. The first of equal ones wins, or the last NaN, and -1 stands for minus infinity. It
  /// reads and writes whole vectors.
  void (*pool)(const float* pixels, std::span<const int32_t> offsets, int64_t count, float* maxima,
               int32_t* winners);
};

inline constexpr int64_t kMostLanes = 16;

/// Those that this CPU can run, from narrow to wide.
std::vector<const Kernels*> runnable_kernels();
/// The widest of them.
const Kernels& kernels();

/// Whether they beat libtorch's here. Other CPUs run them only for a plan that was made elsewhere.
inline bool are_fast() { return kernels().lanes >= 8; }

}  // namespace tugline::vector
