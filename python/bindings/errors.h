#pragma once

namespace tugline {

/// Makes the calling extension raise each C++ error as the `tugline.Error` of its kind.
void translate_errors();

}  // namespace tugline
