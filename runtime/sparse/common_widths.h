#pragma once

#include <type_traits>
#include <utility>

namespace tugline {

/// Calls `work(width)`, with a constant if it is a common one: only then is a loop over a few
/// floats unrolled and vectorised. Some models keep a wide weight beside the vector.
template <class Work>
void with_width(int width, const Work& work) {
  const auto among = [&]<int... kWidths>(std::integer_sequence<int, kWidths...>) {
    return ((width == kWidths && (work(std::integral_constant<int, kWidths>()), true)) || ...);
  };
  if (!among(std::integer_sequence<int, 1, 4, 8, 9, 16, 17>())) work(width);
}

}  // namespace tugline
