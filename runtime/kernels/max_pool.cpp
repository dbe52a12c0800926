#include "runtime/kernels/max_pool.h"

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/window.h"

namespace tugline {

std::tuple<at::Tensor, at::Tensor> max_pool(const at::Tensor& images, c10::IntArrayRef window) {
  const at::Tensor dense = widened(images);
  const WindowAxis y(dense.sizes(), window, 0);
  const WindowAxis x(dense.sizes(), window, 1);
  const std::array sizes{dense.size(0), dense.size(1), y.outputs, x.outputs};
  at::Tensor maxima = new_floats(sizes);
  at::Tensor indices = at::detail::empty_cpu(sizes, at::kLong);
  const int64_t pixels = y.pixels * x.pixels;
  const int64_t padded_width = x.pixels + 2 * x.padding;
  // `steps` maps each offset in the padded image to the same offset in the unpadded one.
  std::vector<int32_t> offsets;
  std::vector<int64_t> steps(y.taps * padded_width);
  for (int64_t row = 0; row < y.taps; ++row) {
    for (int64_t column = 0; column < x.taps; ++column)
      steps[offsets.emplace_back(static_cast<int32_t>(row * padded_width + column))] =
          row * x.pixels + column;
  }
  parallel_for_ranges(sizes[0] * sizes[1], pixels, [&](int64_t begin, int64_t end) {
    std::vector<float> padded((y.pixels + 2 * y.padding) * padded_width + cpu::kMaxSimdWidth,
                              -std::numeric_limits<float>::infinity());
    // A row is pooled at every pixel, which needs no shuffles, and then the strides pick from it.
    std::vector<float> row_maxima(padded_width + cpu::kMaxSimdWidth);
    std::vector<int32_t> argmax(row_maxima.size());
    float* maximum = maxima.mutable_data_ptr<float>() + begin * y.outputs * x.outputs;
    int64_t* index = indices.mutable_data_ptr<int64_t>() + begin * y.outputs * x.outputs;
    for (int64_t plane = begin; plane < end; ++plane) {
      const float* image = floats_of(dense) + plane * pixels;
      for (int64_t row = 0; row < y.pixels; ++row)
        std::copy_n(image + row * x.pixels, x.pixels,
                    &padded[(row + y.padding) * padded_width + x.padding]);
      for (int64_t row = 0; row < y.outputs; ++row) {
        cpu::kernels().max_pool(&padded[row * y.stride * padded_width], offsets,
                                (x.outputs - 1) * x.stride + 1, row_maxima.data(), argmax.data());
        const int64_t top = row * y.stride - y.padding;
        for (int64_t at = 0; at < x.outputs * x.stride; at += x.stride) {
          const int64_t left = at - x.padding;
          *maximum++ = row_maxima[at];
          *index++ = argmax[at] >= 0
                         ? top * x.pixels + left + steps[argmax[at]]
                         : std::max<int64_t>(top, 0) * x.pixels + std::max<int64_t>(left, 0);
        }
      }
    }
  });
  return {narrowed(maxima, images.scalar_type()), indices};
}

}  // namespace tugline
