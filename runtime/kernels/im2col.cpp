#include "runtime/kernels/im2col.h"

#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include <vector>

#include "runtime/base/error.h"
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
    at::parallel_for(0, images_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) {
        for (int64_t output = 0; output < y_.outputs * x_.outputs; ++output)
          row(image, output, visit);
      }
    });
  }

 private:
  template <class Visit>
  void row(int64_t image, int64_t output, const Visit& visit) const {
    const int64_t taps = y_.taps * x_.taps;
    const int64_t plane = y_.pixels * x_.pixels;
    const int64_t first_entry = (image * y_.outputs * x_.outputs + output) * channels_ * taps;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t y = y_.pixel(output / x_.outputs, tap / x_.taps);
      const int64_t x = x_.pixel(output % x_.outputs, tap % x_.taps);
      if (y < 0 || x < 0) continue;
      const int64_t first_pixel = image * channels_ * plane + y * x_.pixels + x;
      for (int64_t channel = 0; channel < channels_; ++channel) {
        visit(first_entry + channel * taps + tap, first_pixel + channel * plane);
      }
    }
  }

  int64_t images_, channels_;
  WindowAxis y_, x_;
};

}  // namespace

at::Tensor im2col(const at::Tensor& images, c10::IntArrayRef window) {
  const Im2colLayout layout(images.sizes(), window);
  const at::Tensor dense = images.contiguous();
  at::Tensor rows = at::zeros(layout.matrix_sizes(), images.options());
  layout.for_each([from = dense.const_data_ptr<float>(), to = rows.mutable_data_ptr<float>()](
                      int64_t entry, int64_t pixel) { to[entry] = from[pixel]; });
  return rows;
}

at::Tensor col2im(const at::Tensor& rows, c10::IntArrayRef sizes, c10::IntArrayRef window) {
  const Im2colLayout layout(sizes, window);
  TUGLINE_CHECK(rows.sizes() == layout.matrix_sizes(), "an im2col matrix of sizes ", rows.sizes(),
                " does not fit images of sizes ", sizes);
  const at::Tensor dense = rows.contiguous();
  at::Tensor images = at::zeros(sizes, rows.options());
  layout.for_each([from = dense.const_data_ptr<float>(), to = images.mutable_data_ptr<float>()](
                      int64_t entry, int64_t pixel) { to[pixel] += from[entry]; });
  return images;
}

}  // namespace tugline
