#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <variant>
#include <vector>

/// Single-threaded kernels on raw memory, for "fast" numerics and served models. They compute in
/// float32. Each is written once with the compiler's vector extensions, and compiled for several
/// SIMD widths.
namespace tugline::cpu {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The size of about equal parts of `size`: at most `limit`, rounded up to a multiple of `unit`.
constexpr int64_t even_part(int64_t size, int64_t limit, int64_t unit) {
  return (size <= limit ? ceil_div(size, unit) : ceil_div(size, ceil_div(size, limit) * unit)) *
         unit;
}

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
/// An output. Its column stride is 1.
using MutableMatrix = MatrixOf<float>;

/// How a packed weight holds its numbers. Each has a header that says how they are decoded.
enum class Encoding : uint8_t { kFloat32, kBfloat16, kFloat16, kInt8, kInt4 };

/// At most this many consecutive rows of a column share a scale. Smaller groups divide it.
inline constexpr int64_t kGroupDepth = 32;

/// The low bits of an int4 group's scale are also its zero point, in steps of a quarter. That goes
/// only to the middle of the values, and a negative scale serves for the other half.
inline constexpr uint16_t kZeroPointMask = 31;
inline constexpr float kZeroPointStep = 0.25F;

constexpr bool has_scales(Encoding encoding) { return encoding >= Encoding::kInt8; }
constexpr int64_t bits_of(Encoding encoding) {
  constexpr std::array<int64_t, 5> kBits{32, 16, 16, 8, 4};
  return kBits[static_cast<size_t>(encoding)];
}

/// A matrix stored as panels of `width` columns, the last of which is padded. A panel holds its
/// rows in order. For integers, a row of 16-bit scales comes before each group of rows.
struct Panels {
  const std::byte* data;
  Encoding encoding;
  int64_t width;
  int64_t depth;
  int64_t group_depth = kGroupDepth;

  /// The bytes of a panel's first rows, with their scales.
  int64_t bytes_of(int64_t rows) const {
    const int64_t groups = has_scales(encoding) ? ceil_div(rows, group_depth) : 0;
    return (rows * bits_of(encoding) + groups * 16) * width / 8;
  }
  int64_t panel_bytes() const { return bytes_of(depth); }
  /// `row` must be the first of a group, and `column` the first of a panel.
  Panels from(int64_t row, int64_t column) const {
    return {data + column / width * panel_bytes() + bytes_of(row), encoding, width, depth,
            group_depth};
  }
};

/// The right operand of a matmul. With panels, the bits of a row of the result depend neither on
/// the other rows nor on how the matmul is cut into parts.
using Weight = std::variant<Matrix, Panels>;

enum class Activation : uint8_t { kNone, kRelu, kSilu, kGelu, kTanhGelu };

/// What a matmul also does to each thread's block of the result, in this order. Null operands are
/// skipped. The mask, the factor and the addend have the result's strides.
struct Epilogue {
  /// Adds the result's old contents.
  bool accumulates = false;
  /// A row that is added to every row. It cannot be combined with `accumulates`.
  const float* bias = nullptr;
  Activation activation = Activation::kNone;
  /// Zeroes the result where the mask is at most 0, as ReLU's gradient does. The mask may be the
  /// result itself, which gives ReLU.
  const float* relu_mask = nullptr;
  const float* addend = nullptr;
  /// Multiplies the result, as the gate of a GLU does.
  const float* factor = nullptr;
};

/// `pointer + offset`, unless the pointer is null.
template <class Number>
Number* offset_by(Number* pointer, int64_t offset) {
  return pointer != nullptr ? pointer + offset : nullptr;
}

/// `result = epilogue(left @ right)`, of sizes [rows, depth] @ [depth, columns]. No size is 0.
/// With a packed weight, the rows of `left` are contiguous.
struct Matmul {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  Matrix left;
  Weight right;
  MutableMatrix result;
  Epilogue epilogue = {};

  /// The matmul that computes a block of the result, clipped to its edges. With a packed weight,
  /// `column` must be the first of a panel.
  Matmul part(int64_t row, int64_t height, int64_t column, int64_t width) const {
    const int64_t offset = row * result.row_stride + column;
    return {std::min(height, rows - row),
            depth,
            std::min(width, columns - column),
            left.from(row, 0),
            std::visit([&](const auto& weight) { return Weight(weight.from(0, column)); }, right),
            result.from(row, column),
            {epilogue.accumulates, offset_by(epilogue.bias, column), epilogue.activation,
             offset_by(epilogue.relu_mask, offset), offset_by(epilogue.addend, offset),
             offset_by(epilogue.factor, offset)}};
  }
};

/// The formats of 16-bit numbers.
enum class Half : uint8_t { kBfloat16, kFloat16 };
using HalfMatrix = MatrixOf<const uint16_t>;

/// A matmul of strided 16-bit factors. It either adds to `sum`, or else writes `result`.
struct HalfMatmul {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  Half format;
  HalfMatrix left;
  HalfMatrix right;
  MutableMatrix sum = {};
  MatrixOf<uint16_t> result = {};
  /// These are for a result, and as in an `Epilogue`.
  const float* bias = nullptr;
  bool has_relu = false;
  const uint16_t* relu_mask = nullptr;

  HalfMatmul part(int64_t row, int64_t height, int64_t column, int64_t width) const {
    HalfMatmul m = *this;
    m.rows = std::min(height, rows - row);
    m.columns = std::min(width, columns - column);
    m.left = left.from(row, 0);
    m.right = right.from(0, column);
    m.sum.data = offset_by(sum.data, row * sum.row_stride + column);
    m.result.data = offset_by(result.data, row * result.row_stride + column);
    m.bias = offset_by(bias, column);
    m.relu_mask = offset_by(relu_mask, row * result.row_stride + column);
    return m;
  }
};

struct SgdRule {
  float lr, momentum, dampening;
  bool nesterov;
  /// The momentum has no values yet.
  bool is_first;
};

struct AdamRule {
  /// The rates are 1 - beta1 and 1 - beta2, and `shrinkage` is AdamW's factor for the weights.
  float mean_rate, beta2, square_rate, shrinkage, step_size, inverse_correction, eps;
};

inline constexpr size_t kMostMoments = 3;

/// An optimiser's step for a 16-bit parameter. All arrays have one layout.
struct HalfUpdate {
  Half format;
  uint16_t* parameter;
  const float* gradient;
  /// It may be null. Where the parameter is not the master's value, rounded, the parameter counts.
  float* master;
  /// They are float32 with a master, and else like the parameter. Those not in use are null.
  std::array<void*, kMostMoments> moments;
  /// The rule gets `gradient * sign + parameter * weight_decay`.
  float sign, weight_decay;
  std::variant<SgdRule, AdamRule> rule;
};

/// One head of scaled dot-product attention. All rows are contiguous, and no size is 0.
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
  MutableMatrix output;
  MutableMatrix logsumexp;
};

struct HeadGradients {
  Matrix output;
  MutableMatrix query;
  MutableMatrix key;
  MutableMatrix value;
};

inline constexpr int64_t kKvBlockTokens = 16;
inline constexpr int64_t kPagedTileRows = 6;

/// One head's query for one token. It attends to the keys at those positions, both included.
struct PagedQuery {
  int64_t first_key;
  int64_t last_key;
  /// A score that joins the softmax and has no value.
  float sink;
  float* output;
};

/// Up to `kPagedTileRows` queries of one sequence, by rising position, that share a head of keys.
struct PagedTile {
  std::span<const PagedQuery> rows;
  /// It has no gaps.
  Matrix queries;
  /// The head within block 0. It has its keys as [width, token], and then its values as [columns /
  /// kKvBlockTokens, token, kKvBlockTokens].
  const float* cache;
  int64_t block_stride;
  /// The sequence's block table.
  const int32_t* blocks;
  int64_t value_width;
  float scale;
  float softcap;
  /// Scratch memory. A row has room for the keys of all rows, and for two blocks more.
  MutableMatrix scores;
};

/// An elementwise op with one or two operands. A gradient op takes the output's gradient, and then
/// the input of the forward function.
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

/// One channel of a batch of images: `count` runs of `size` floats, which lie `stride` apart.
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
struct Affine {
  const float* x;
  float centre;
  float x_factor;
  const float* y;
  float y_factor;
  float offset;
};

/// The kernels of one SIMD width.
struct Kernels {
  int64_t simd_width;
  /// The width of the panels that `matmul` takes.
  int64_t panel_width;
  void (*matmul)(const Matmul& matmul);
  /// Applies an epilogue, less its accumulation, to a result that another library has computed.
  void (*apply_epilogue)(const Epilogue& epilogue, MutableMatrix result, int64_t rows,
                         int64_t columns);
  /// Decodes one column of a packed weight.
  void (*read_column)(const Panels& weight, int64_t column, float* target);
  void (*attend)(const Head& head);
  void (*attend_backward)(const Head& head, const HeadGradients& gradients);
  void (*apply)(Operation operation, const float* a, const float* b, float* result, int64_t count);
  /// Adds each row of the matrix to `sums`. The rows are contiguous.
  void (*add_rows)(Matrix matrix, int64_t rows, int64_t columns, float* sums);
  /// Ignores NaNs.
  float (*maximum)(const float* x, int64_t count);
  /// Returns the sum of `exp(x - shift)`. Unless `result` is null, it gets the terms times
  /// `factor`.
  float (*exponentiate)(const float* x, int64_t count, float shift, float factor, float* result);
  /// Returns the sums of `a - a_centre` and of `(a - a_centre) * (b - b_centre)`.
  Moments (*moments)(const Planes& planes, const float* a, float a_centre, const float* b,
                     float b_centre);
  void (*affine)(const Planes& planes, const Affine& terms, float* result);
  /// For each of `count` positions, finds the largest pixel at the given offsets from it, and that
  /// offset. The first of equal pixels wins, or the last NaN; the offset is -1 if all are minus
  /// infinity. It reads and writes whole vectors.
  void (*max_pool)(const float* pixels, std::span<const int32_t> offsets, int64_t count,
                   float* maxima, int32_t* argmax);
  void (*half_matmul)(const HalfMatmul& matmul);
  void (*widen)(Half format, const uint16_t* source, float* target, int64_t count);
  /// Rounds as libtorch does.
  void (*narrow)(Half format, const float* source, uint16_t* target, int64_t count);
  void (*update)(const HalfUpdate& update, int64_t begin, int64_t end);
  void (*attend_paged)(const PagedTile& tile);
  /// The weight may be null.
  void (*rms_normalize)(const float* x, const float* weight, float epsilon, float* result,
                        int64_t count);
  /// Rotary position embedding of a row of two halves.
  void (*rotate_halves)(const float* x, const float* cos, const float* sin, float* result,
                        int64_t half);
};

inline constexpr int64_t kMaxSimdWidth = 16;

/// The kernels of each width that this CPU can run, from narrow to wide.
std::vector<const Kernels*> runnable_kernels();
/// The widest of those that libtorch would use too, so `ATEN_CPU_CAPABILITY` limits them.
const Kernels& kernels();

/// Whether our kernels beat libtorch's on this CPU. If not, they run only for a plan that was made
/// on another host.
inline bool are_fast() { return kernels().simd_width >= 8; }

}  // namespace tugline::cpu
