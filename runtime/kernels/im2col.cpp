#include "runtime/kernels/im2col.h"

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <vector>

#include "runtime/base/error.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/window.h"

namespace tugline {
namespace {

class Im2colLayout {
 public:
  Im2colLayout(c10::IntArrayRef sizes, c10::IntArrayRef window)
      : images_(sizes.at(0)), channels_(sizes.at(1)), y_(sizes, window, 0), x_(sizes, window, 1) {}

  std::vector<int64_t> matrix_sizes() const {
    return {images_ * y_.outputs * x_.outputs, channels_ * y_.taps * x_.taps};
  }

  /// Calls `visit(entry, pixel)` with the flat indices of each entry that is not padding.
  /// One thread does all of an image, so sums have a fixed order.
  template <class Visit>
  void for_each(const Visit& visit) const {
    // The same pixel of many large planes would evict itself from the cache.
    constexpr int64_t kSmallPlane = 64, kPlanesAtATime = 8;
    const int64_t block = y_.pixels * x_.pixels <= kSmallPlane ? channels_ : kPlanesAtATime;
    at::parallel_for(0, images_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) {
        for (int64_t y = 0; y < y_.outputs; ++y) {
          for (int64_t first = 0; first < channels_; first += block) {
            for (int64_t x = 0; x < x_.outputs; ++x)
              row({image, y, x}, first, std::min(block, channels_ - first), visit);
          }
        }
      }
    });
  }

 private:
  struct Output {
    int64_t image, y, x;
  };

  /// Visits the part of an output pixel's row that `count` channels fill.
  template <class Visit>
  void row(Output output, int64_t first_channel, int64_t count, const Visit& visit) const {
    const int64_t taps = y_.taps * x_.taps;
    const int64_t plane = y_.pixels * x_.pixels;
    const int64_t index = (output.image * y_.outputs + output.y) * x_.outputs + output.x;
    const int64_t first_plane = (output.image * channels_ + first_channel) * plane;
    int64_t entry = (index * channels_ + first_channel) * taps;
    for (int64_t y_tap = 0; y_tap < y_.taps; ++y_tap) {
      const int64_t y = y_.pixel(output.y, y_tap);
      for (int64_t x_tap = 0; x_tap < x_.taps; ++x_tap, ++entry) {
        const int64_t x = x_.pixel(output.x, x_tap);
        if (y < 0 || x < 0) continue;
        const int64_t pixel = first_plane + y * x_.pixels + x;
        for (int64_t channel = 0; channel < count; ++channel)
          visit(entry + channel * taps, pixel + channel * plane);
      }
    }
  }

  int64_t images_, channels_;
  WindowAxis y_, x_;
};

}  // namespace

at::Tensor im2col(const at::Tensor& images, c10::IntArrayRef window) {
  const Im2colLayout layout(images.sizes(), window);
  const at::Tensor dense = widened(images);
  at::Tensor rows = at::zeros(layout.matrix_sizes(), dense.options());
  layout.for_each([from = dense.const_data_ptr<float>(), to = rows.mutable_data_ptr<float>()](
                      int64_t entry, int64_t pixel) { to[entry] = from[pixel]; });
  return narrowed(rows, images.scalar_type());
}

at::Tensor col2im(const at::Tensor& rows, c10::IntArrayRef sizes, c10::IntArrayRef window) {
  const Im2colLayout layout(sizes, window);
  TUGLINE_CHECK(rows.sizes() == layout.matrix_sizes(), "an im2col matrix of sizes ", rows.sizes(),
                " does not fit images of sizes ", sizes);
  const at::Tensor dense = widened(rows);
  at::Tensor images = at::zeros(sizes, dense.options());
  layout.for_each([from = dense.const_data_ptr<float>(), to = images.mutable_data_ptr<float>()](
                      int64_t entry, int64_t pixel) { to[pixel] += from[entry]; });
  return narrowed(images, rows.scalar_type());
}

}  // namespace tugline
