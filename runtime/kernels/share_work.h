#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace tugline {

/// Calls `work` for each index below `count`, on this thread's team of libtorch's threads. Each
/// takes the next index when it is free, so one that is held up delays the others little.
void share_work(int64_t count, c10::function_ref<void(int64_t)> work);

}  // namespace tugline
