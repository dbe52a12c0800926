#pragma once

#include <c10/util/ArrayRef.h>

namespace tugline {

/// One axis of a convolution's or a pool's sliding window. A window is eight numbers: its size,
/// stride, padding and dilation, each for both axes.
struct WindowAxis {
  WindowAxis(c10::IntArrayRef sizes, c10::IntArrayRef window, int axis)
      : pixels(sizes.at(2 + axis)),
        taps(window.at(axis)),
        stride(window.at(2 + axis)),
        padding(window.at(4 + axis)),
        dilation(window.at(6 + axis)),
        outputs((pixels + 2 * padding - dilation * (taps - 1) - 1) / stride + 1) {}

  /// The input pixel that a tap reads for an output pixel. It is negative in the padding.
  int64_t pixel(int64_t output, int64_t tap) const {
    const int64_t index = output * stride - padding + tap * dilation;
    return index < pixels ? index : -1;
  }

  int64_t pixels, taps, stride, padding, dilation, outputs;
};

}  // namespace tugline
