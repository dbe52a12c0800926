#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/threshold_backward.h>
#include <gtest/gtest.h>

#include <random>

#include "runtime/kernels/cpu/kernels.h"

// Checks each SIMD width against libtorch in float64.
namespace tugline::cpu {

const Kernels& sixteen_lanes();

namespace {

class CpuKernels : public testing::Test {
 protected:
  CpuKernels() { widths.push_back(&sixteen_lanes()); }

  int64_t up_to(int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(chance); }
  at::Tensor noise(int64_t rows, int64_t columns) {
    return at::empty({rows, columns}).normal_(0, 1, generator);
  }

  /// Row-major, column-major, or with gaps both ways.
  at::Tensor any_layout(int64_t rows, int64_t columns) {
    const int64_t layout = up_to(5);
    if (layout == 5) return noise(rows, 2 * columns).slice(1, 0, 2 * columns, 2);
    return layout > 2 ? noise(rows, columns) : noise(columns, rows).t();
  }

  static Matrix in(const at::Tensor& x) { return {x.data_ptr<float>(), x.stride(0), x.stride(1)}; }
  static MutableMatrix out(const at::Tensor& x) { return {x.data_ptr<float>(), x.stride(0), 1}; }
  static at::Tensor wide(const at::Tensor& x) { return x.to(at::kDouble); }
  static double error(const at::Tensor& x, const at::Tensor& truth) {
    return wide(x).sub(truth).abs().max().item<double>();
  }

  static at::Tensor pack(const at::Tensor& matrix, int64_t width) {
    const at::Tensor padded =
        matrix.new_zeros({matrix.size(0), ceil_div(matrix.size(1), width) * width});
    padded.slice(1, 0, matrix.size(1)).copy_(matrix);
    return padded.unflatten(1, {-1, width}).transpose(0, 1).contiguous();
  }

  static at::Tensor activate(Activation activation, const at::Tensor& x) {
    if (activation == Activation::kNone) return x;
    if (activation == Activation::kRelu) return x.relu();
    if (activation == Activation::kSilu) return x.mul(x.sigmoid());
    return at::gelu(x, activation == Activation::kGelu ? "none" : "tanh");
  }

  std::vector<const Kernels*> widths = runnable_kernels();
  std::mt19937 chance{1};
  at::Generator generator = at::detail::createCPUGenerator(1);
};

TEST_F(CpuKernels, MultiplyAnySizesFormatsAndEpiloguesAndWriteNothingElse) {
  for (int trial = 0; trial < 300; ++trial) {
    const int64_t rows = up_to(trial % 30 == 0 ? 1200 : trial % 2 == 0 ? 12 : 70);
    const int64_t depth = trial % 3 == 0 ? 16 * up_to(70) : up_to(300);
    const int64_t columns = trial % 5 == 1 ? 32 * up_to(10) : up_to(trial % 30 == 2 ? 2500 : 150);
    const bool is_packed = up_to(3) == 1;
    const at::Tensor left = is_packed ? noise(rows, depth) : any_layout(rows, depth);
    const at::Tensor right = any_layout(depth, columns);
    const int64_t gap = up_to(2) == 1 ? 0 : 3;
    const at::Tensor bias = noise(1, columns), before = noise(rows + 1, columns + gap);
    const at::Tensor mask = noise(rows, columns + gap), addend = noise(rows, columns + gap);
    const int64_t start = up_to(3);
    const Epilogue epilogue{start == 1, start == 2 ? bias.data_ptr<float>() : nullptr,
                            static_cast<Activation>(up_to(2) == 1 ? 0 : up_to(4)),
                            up_to(3) == 1 ? mask.data_ptr<float>() : nullptr,
                            up_to(3) == 1 ? addend.data_ptr<float>() : nullptr};

    const auto corner = [&](const at::Tensor& x) {
      return x.slice(0, 0, rows).slice(1, 0, columns);
    };
    at::Tensor y = wide(left).mm(wide(right));
    if (start != 3) y.add_(start == 1 ? corner(before) : bias);
    y = activate(epilogue.activation, y);
    if (epilogue.relu_mask != nullptr) y.masked_fill_(corner(mask).le(0), 0);
    if (epilogue.addend != nullptr) y.add_(corner(addend));
    const at::Tensor truth = wide(before);
    corner(truth).copy_(y);

    for (const Kernels* kernels : widths) {
      const int64_t width = kernels->panel_width;
      const at::Tensor panels = is_packed ? pack(right, width) : right;
      const auto* bytes = static_cast<const std::byte*>(panels.const_data_ptr());
      const Weight weight =
          is_packed ? Weight(Panels{bytes, Encoding::kFloat32, width, depth}) : in(right);
      const at::Tensor result = before.clone();
      kernels->matmul({rows, depth, columns, in(left), weight, out(result), epilogue});
      // Sums of up to 1,120 terms of size 1.
      ASSERT_LT(error(result, truth), 3e-4)
          << "trial " << trial << ", width " << kernels->simd_width;
    }
  }
}

TEST_F(CpuKernels, MultiplySixteenBitFactorsAndRoundEachSumOnce) {
  auto halves = [](const at::Tensor& x) { return static_cast<uint16_t*>(x.data_ptr()); };
  for (int trial = 0; trial < 60; ++trial) {
    const int64_t rows = up_to(trial % 30 == 0 ? 1200 : trial % 2 == 0 ? 12 : 70);
    const int64_t depth = trial % 3 == 0 ? 16 * up_to(70) : up_to(300);
    const int64_t columns = trial % 5 == 1 ? 32 * up_to(10) : up_to(trial % 30 == 2 ? 2500 : 150);
    const Half format = up_to(2) == 1 ? Half::kBfloat16 : Half::kFloat16;
    const auto dtype = format == Half::kFloat16 ? at::kHalf : at::kBFloat16;
    // Sums of small integers are exact in float32, in any order.
    auto integers = [&](const at::Tensor& like) {
      return like.new_empty_strided(like.sizes(), like.strides(), at::dtype(dtype))
          .copy_(like.mul(4).round());
    };
    const at::Tensor left = integers(any_layout(rows, depth));
    const at::Tensor right = integers(any_layout(depth, columns));
    const at::Tensor bias = noise(1, columns).round(), mask = integers(noise(rows, columns));
    const at::Tensor before = noise(rows, columns).round();
    const at::Tensor product = wide(left).mm(wide(right));
    const bool has_mask = up_to(2) == 1, has_relu = !has_mask && up_to(2) == 1;
    at::Tensor truth = has_relu ? product.add(bias).relu() : product.add(bias);
    if (has_mask) truth.masked_fill_(mask.le(0), 0);

    for (const Kernels* kernels : widths) {
      const at::Tensor sum = before.clone(), result = left.new_empty({rows, columns});
      HalfMatmul m{rows,
                   depth,
                   columns,
                   format,
                   {halves(left), left.stride(0), left.stride(1)},
                   {halves(right), right.stride(0), right.stride(1)},
                   out(sum)};
      kernels->half_matmul(m);
      ASSERT_EQ(error(sum, product.add(before)), 0) << trial << ", width " << kernels->simd_width;
      m.sum = {};
      m.result = {halves(result), columns, 1};
      m.bias = bias.data_ptr<float>();
      m.has_relu = has_relu;
      m.relu_mask = has_mask ? halves(mask) : nullptr;
      kernels->half_matmul(m);
      ASSERT_TRUE(result.equal(truth.to(dtype))) << trial << ", width " << kernels->simd_width;
    }
  }
}

TEST_F(CpuKernels, ConvertSixteenBitNumbersAsLibtorchDoes) {
  // These include NaNs, infinities and subnormal numbers, and every eighth is a tie.
  const at::Tensor bits = at::empty({100'003}, at::kInt).random_(INT32_MIN, INT32_MAX, generator);
  bits.slice(0, 0, bits.numel(), 8).bitwise_and_(~0xfff);
  const at::Tensor floats = bits.view(at::kFloat);
  for (const auto dtype : {at::kBFloat16, at::kHalf}) {
    const Half format = dtype == at::kHalf ? Half::kFloat16 : Half::kBfloat16;
    for (const Kernels* kernels : widths) {
      const at::Tensor halves = at::empty(floats.sizes(), dtype), back = at::empty(floats.sizes());
      auto* narrow = static_cast<uint16_t*>(halves.data_ptr());
      kernels->narrow(format, floats.data_ptr<float>(), narrow, floats.numel());
      kernels->widen(format, narrow, back.data_ptr<float>(), floats.numel());
      EXPECT_TRUE(back.allclose(floats.to(dtype).to(at::kFloat), 0, 0, true))
          << kernels->simd_width;
    }
  }
}

TEST_F(CpuKernels, ActivationsAndTheirGradientsAreWithinRounding) {
  const at::Tensor x = at::linspace(-30, 30, 6003);
  const at::Tensor exact = wide(x);
  const at::Tensor ones = at::ones({x.numel()});
  const std::vector<std::tuple<Operation, at::Tensor, at::Tensor>> cases{
      {Operation::kRelu, x, exact.relu()},
      {Operation::kTanh, x, exact.tanh()},
      {Operation::kSigmoid, x, exact.sigmoid()},
      {Operation::kGelu, x, at::gelu(exact)},
      {Operation::kTanhGelu, x, at::gelu(exact, "tanh")},
      {Operation::kReluGradient, ones, at::threshold_backward(wide(ones), exact, 0)},
      {Operation::kGeluGradient, ones, at::gelu_backward(wide(ones), exact)},
      {Operation::kTanhGeluGradient, ones, at::gelu_backward(wide(ones), exact, "tanh")}};
  for (const Kernels* kernels : widths) {
    for (const auto& [operation, first, truth] : cases) {
      const at::Tensor result = at::empty({x.numel()});
      kernels->apply(operation, first.data_ptr<float>(), x.data_ptr<float>(),
                     result.data_ptr<float>(), x.numel());
      EXPECT_TRUE(wide(result).allclose(truth, 1e-6, 2e-6)) << static_cast<int>(operation);
      const float nan = std::numeric_limits<float>::quiet_NaN();
      float of_nan = 0;
      kernels->apply(operation, &nan, &nan, &of_nan, 1);
      EXPECT_TRUE(std::isnan(of_nan)) << static_cast<int>(operation);
    }
  }
}

TEST_F(CpuKernels, SumsAndSoftmaxPartsCoverEveryElement) {
  for (int trial = 0; trial < 40; ++trial) {
    const at::Tensor x = noise(up_to(40), up_to(trial % 2 == 0 ? 20 : 1500)).mul(5);
    const int64_t width = x.size(1);
    const float* first = x.data_ptr<float>();
    for (const Kernels* kernels : widths) {
      const at::Tensor sums = at::ones({width});
      kernels->add_rows(in(x), x.size(0), width, sums.data_ptr<float>());
      EXPECT_LT(error(sums, wide(x).sum(0).add(1)), 1e-4);

      const float most = kernels->maximum(first, width);
      EXPECT_EQ(most, x[0].max().item<float>());
      const float total = kernels->exponentiate(first, width, most, 1, nullptr);
      kernels->exponentiate(first, width, most, 1 / total, sums.data_ptr<float>());
      EXPECT_LT(error(sums, wide(x[0]).softmax(0)), 1e-6);

      const Planes planes{0, x.size(0), width, width};
      const auto [sum, squares] = kernels->moments(planes, first, 1, first, 1);
      EXPECT_NEAR(sum, wide(x).sub(1).sum().item<double>(), 1e-2);
      EXPECT_NEAR(squares / wide(x).sub(1).square().sum().item<double>(), 1, 1e-6);
      const at::Tensor mixed = at::empty(x.sizes());
      kernels->affine(planes, {first, 1, 2, first, 3, 4}, mixed.data_ptr<float>());
      EXPECT_LT(error(mixed, wide(x).mul(5).add(2)), 1e-4);
    }
  }
}

TEST_F(CpuKernels, AttendAndItsGradientsWithAnyMask) {
  for (int trial = 0; trial < 24; ++trial) {
    const int64_t queries = up_to(100);
    const int64_t keys = up_to(100);
    const int64_t width = up_to(40);
    const bool is_causal = trial % 2 == 0;
    const bool has_mask = trial % 3 == 0;
    const at::Tensor q = noise(queries, width), k = noise(keys, width), v = noise(keys, width);
    const at::Tensor mask = noise(queries, keys), of_output = noise(queries, width);
    at::Tensor scores = wide(q).mm(wide(k).t()).mul(0.25).add(mask, has_mask ? 1 : 0);
    if (is_causal) scores.masked_fill_(at::ones(scores.sizes()).triu(1).to(at::kBool), -INFINITY);
    const at::Tensor weights = scores.softmax(1);
    const at::Tensor of_weights = wide(of_output).mm(wide(v).t());
    const at::Tensor of_scores =
        weights.mul(of_weights.sub(of_weights.mul(weights).sum(1, true))).mul(0.25);
    for (const Kernels* kernels : widths) {
      const at::Tensor output = noise(queries, width), logsumexp = noise(queries, 1);
      const at::Tensor of_q = q.clone(), of_k = k.clone(), of_v = v.clone();
      const Head head{queries,     keys,          width,
                      0.25,        is_causal,     in(q),
                      in(k),       in(v),         has_mask ? in(mask) : Matrix{},
                      out(output), out(logsumexp)};
      kernels->attend(head);
      kernels->attend_backward(head, {in(of_output), out(of_q), out(of_k), out(of_v)});
      EXPECT_LT(error(output, weights.mm(wide(v))), 1e-5);
      EXPECT_LT(error(of_q, of_scores.mm(wide(k))), 5e-5);
      EXPECT_LT(error(of_k, of_scores.t().mm(wide(q))), 5e-5);
      EXPECT_LT(error(of_v, weights.t().mm(wide(of_output))), 5e-5);
    }
  }
}

}  // namespace
}  // namespace tugline::cpu
