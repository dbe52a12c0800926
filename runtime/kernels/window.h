#pragma once

#include <c10/util/ArrayRef.h>

namespace tugline {

/// How a window moves along one axis of images. A window is eight numbers: its size, stride,
/// padding and dilation, each for both axes.
struct WindowAxis {
  WindowAxis(c10::IntArrayRef sizes, c10::IntArrayRef window, int axis)
      : pixels(sizes.at(2 + axis)),
        taps(window.at(axis)),
        stride(window.at(2 + axis)),
        padding(window.at(4 + axis)),
        dilation(window.at(6 + axis)),
        places((pixels + 2 * padding - dilation * (taps - 1) - 1) / stride + 1) {}

  /// Negative in the padding.
  int64_t pixel(int64_t place, int64_t tap) const {
    const int64_t index = place * stride - padding + tap * dilation;
    return index < pixels ? index : -1;
  }

  int64_t pixels, taps, stride, padding, dilation, places;
};

}  // namespace tugline
