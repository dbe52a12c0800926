#include "runtime/kernels/max_pool.h"

#include <bit>
#include <cmath>
#include <limits>

#include "runtime/kernels/floats.h"
#include "runtime/kernels/window.h"

namespace tugline {
namespace {

/// Integers that are ordered as their floats are, with NaN the greatest. To compare those needs no
/// branch, and branches on pixels cannot be predicted.
int32_t rank_of_pixel(float pixel) {
  const auto bits = std::bit_cast<int32_t>(pixel);
  const int32_t size = bits & std::numeric_limits<int32_t>::max();
  const int32_t sign = bits >> 31;
  return std::isnan(pixel) ? std::numeric_limits<int32_t>::max() : (size ^ sign) - sign;
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> max_pool(const at::Tensor& images, c10::IntArrayRef window) {
  const at::Tensor dense = images.contiguous();
  const WindowAxis y(dense.sizes(), window, 0);
  const WindowAxis x(dense.sizes(), window, 1);
  const std::array sizes{dense.size(0), dense.size(1), y.places, x.places};
  at::Tensor maxima = new_floats(sizes);
  at::Tensor indices = at::detail::empty_cpu(sizes, at::kLong);
  const int64_t pixels = y.pixels * x.pixels;
  share_ranges(sizes[0] * sizes[1], pixels, [&](int64_t begin, int64_t end) {
    // The high half ranks a pixel. The low half makes the first of equal ones win, or the last NaN.
    std::vector<int64_t> keys(pixels);
    constexpr int64_t kLow = std::numeric_limits<uint32_t>::max();
    float* maximum = maxima.mutable_data_ptr<float>() + begin * y.places * x.places;
    int64_t* index = indices.mutable_data_ptr<int64_t>() + begin * y.places * x.places;
    for (int64_t plane = begin; plane < end; ++plane) {
      const float* image = floats_of(dense) + plane * pixels;
      for (int64_t i = 0; i < pixels; ++i)
        keys[i] = rank_of_pixel(image[i]) * (kLow + 1) + (std::isnan(image[i]) ? i : kLow - i);
      for (int64_t row = 0; row < y.places; ++row) {
        const auto [top, bottom] = y.span(row);
        for (int64_t column = 0; column < x.places; ++column) {
          const auto [left, right] = x.span(column);
          int64_t best = keys[top * x.pixels + left];
          for (int64_t i = top; i < bottom; ++i) {
            for (int64_t j = left; j < right; ++j) best = std::max(best, keys[i * x.pixels + j]);
          }
          const bool is_nan = best >> 32 == std::numeric_limits<int32_t>::max();
          *index = is_nan ? best & kLow : kLow - (best & kLow);
          *maximum++ = image[*index++];
        }
      }
    }
  });
  return {maxima, indices};
}

}  // namespace tugline
