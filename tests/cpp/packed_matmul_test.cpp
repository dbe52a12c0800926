#include "runtime/kernels/packed_matmul.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>
#include <gtest/gtest.h>

#include <random>

#include "runtime/kernels/quantize.h"

namespace tugline::cpu {

const Kernels& sixteen_lanes();

namespace {

constexpr std::array kEncodings{Encoding::kFloat32, Encoding::kBfloat16, Encoding::kFloat16,
                                Encoding::kInt8, Encoding::kInt4};

class PackedMatmul : public testing::Test {
 protected:
  PackedMatmul() { widths.push_back(&sixteen_lanes()); }

  int64_t up_to(int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(chance); }
  at::Tensor noise(at::IntArrayRef sizes) { return at::empty(sizes).normal_(0, 1, generator); }

  static EncodedMatrix encode(const at::Tensor& weight, Encoding encoding) {
    if (has_scales(encoding)) return quantize(weight, encoding);
    const auto half = encoding == Encoding::kFloat16 ? at::kHalf : at::kBFloat16;
    return {encoding == Encoding::kFloat32 ? weight : weight.to(half), {}, weight.size(-1)};
  }

  /// As [depth, columns].
  static at::Tensor decode(const EncodedMatrix& m) {
    const auto scales = m.scales.defined() ? std::optional(m.scales) : std::nullopt;
    return dequantize(m.values, scales, m.depth, m.group_depth, at::kFloat, {});
  }

  static at::Tensor pack(const EncodedMatrix& m, int64_t width = kernels().panel_width) {
    return MatrixPacker(MatrixPacker::bytes_for(m, width), width).pack(m);
  }

  static bool have_equal_bits(const at::Tensor& a, const at::Tensor& b) {
    return a.view(at::kInt).equal(b.view(at::kInt));
  }

  std::vector<const Kernels*> widths = runnable_kernels();
  std::mt19937 chance{1};
  at::Generator generator = at::detail::createCPUGenerator(1);
};

TEST_F(PackedMatmul, GivesARowTheSameBitsInAnyBatchAndAnyPartForEachEncodingAndWidth) {
  for (int trial = 0; trial < 50; ++trial) {
    const int64_t rows = trial == 7 ? 1040 : 14 + up_to(20);
    const int64_t depth = up_to(trial % 2 == 0 ? 700 : 70), columns = up_to(trial == 7 ? 9 : 130);
    EncodedMatrix matrix = encode(noise({columns, depth + 16}), kEncodings.at(trial % 5));
    // Slices have groups of all sizes.
    const int64_t skipped = trial % 3 == 0 ? 0 : up_to(16);
    if (matrix.scales.defined()) matrix = matrix.slice(1, {{skipped, matrix.depth}});
    const at::Tensor weight = decode(matrix), left = noise({rows, matrix.depth});
    const at::Tensor bias = noise({columns}), addend = noise({rows, columns});
    const at::Tensor factor = noise({rows, columns});
    for (const Kernels* kernels : widths) {
      SCOPED_TRACE(testing::Message() << "trial " << trial << ", width " << kernels->simd_width);
      const at::Tensor bytes = pack(matrix, kernels->panel_width);
      const Panels panels{static_cast<const std::byte*>(bytes.const_data_ptr()), matrix.encoding(),
                          kernels->panel_width, matrix.depth, matrix.group_depth};
      auto multiply = [&](int64_t height, int64_t width, const Epilogue& epilogue) {
        at::Tensor result = noise({rows, columns});
        const Matmul whole{rows,    matrix.depth,
                           columns, {left.data_ptr<float>(), matrix.depth, 1},
                           panels,  {result.data_ptr<float>(), columns, 1},
                           epilogue};
        for (int64_t row = 0; row < rows; row += height) {
          for (int64_t column = 0; column < columns; column += width)
            kernels->matmul(whole.part(row, height, column, width));
        }
        return result;
      };
      // Sums of up to 716 terms of size 1.
      ASSERT_TRUE(
          multiply(rows, columns, {})
              .allclose(left.to(at::kDouble).mm(weight.to(at::kDouble)).to(at::kFloat), 0, 2e-4));

      const Epilogue epilogue{.bias = trial % 4 == 0 ? nullptr : bias.data_ptr<float>(),
                              .activation = static_cast<Activation>(trial / 5 % 5),
                              .addend = addend.data_ptr<float>(),
                              .factor = factor.data_ptr<float>()};
      const at::Tensor together = multiply(rows, columns, epilogue);
      for (const int64_t height : {1, 2, 3, 4, 5, 13})
        ASSERT_TRUE(have_equal_bits(multiply(height, panels.width * up_to(8), epilogue), together))
            << height;

      const int64_t column = up_to(columns) - 1;
      const at::Tensor read = at::empty({matrix.depth});
      kernels->read_column(panels, column, read.data_ptr<float>());
      ASSERT_TRUE(read.equal(weight.select(1, column)));
    }
  }
}

TEST_F(PackedMatmul, GivesTheSameBitsOnAnyNumberOfThreads) {
  const auto restore =
      c10::make_scope_exit([before = at::get_num_threads()] { at::set_num_threads(before); });
  for (const Encoding encoding : kEncodings) {
    for (const int64_t columns : {9, 200}) {
      const EncodedMatrix gate = encode(noise({columns, 600}), encoding);
      const EncodedMatrix up = encode(noise({columns, 600}), encoding);
      const at::Tensor rows = noise({300, 600}).div(25), gate_panels = pack(gate),
                       up_panels = pack(up);
      auto glu = [&](int64_t count, int threads) {
        at::set_num_threads(threads);
        return packed_matmul(rows.slice(0, 0, count), gate_panels, packed_layout(gate), {},
                             static_cast<int64_t>(Activation::kSilu), {}, {}, false, up_panels);
      };
      const at::Tensor alone = glu(300, 1), gated = rows.mm(decode(gate));
      EXPECT_TRUE(alone.allclose(gated.mul(gated.sigmoid()).mul(rows.mm(decode(up))), 1e-4, 1e-4));
      for (const int64_t count : {1, 16, 300})
        EXPECT_TRUE(have_equal_bits(glu(count, 3), alone.slice(0, 0, count)));
    }
  }
}

TEST_F(PackedMatmul, RefusesALayoutThatItsPanelsDoNotHave) {
  const at::Tensor panels = pack(encode(noise({16, 40}), Encoding::kInt8)),
                   index = at::empty({1}, at::kLong).zero_();
  EXPECT_NO_THROW(packed_lookup(panels, {40, 16, 3, 32}, index));
  for (const auto& layout : std::vector<std::vector<int64_t>>{{41, 16, 3, 32},
                                                              {40, 99, 3, 32},
                                                              {40, 16, 0, 32},
                                                              {40, 16, 5, 32},
                                                              {40, 16, 3, 0},
                                                              {40}})
    EXPECT_THROW(packed_lookup(panels, layout, index), c10::Error);
}

TEST_F(PackedMatmul, ASliceOfAQuantisedMatrixKeepsEveryWeight) {
  for (const Encoding encoding : {Encoding::kInt8, Encoding::kInt4}) {
    const EncodedMatrix whole = quantize(noise({101, 101}), encoding);
    for (int trial = 0; trial < 40; ++trial) {
      const int64_t unit = int64_t{1} << trial % 5, dim = trial % 2;
      const int64_t begin = unit * (up_to(32 / unit) - 1), middle = 32 + unit * up_to(32 / unit);
      const int64_t end = 64 + up_to(37);
      const at::Tensor all = decode(whole).t();
      EXPECT_TRUE(
          decode(whole.slice(dim, {{begin, middle}, {64, end}}))
              .t()
              .equal(at::cat({all.slice(dim, begin, middle), all.slice(dim, 64, end)}, dim)));
    }
    EXPECT_EQ(whole.slice(1, {{32, 101}}).group_depth, kGroupDepth);
  }
}

}  // namespace
}  // namespace tugline::cpu
