#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

/// Parallel loops on the calling thread's pool of libtorch's intra-op threads.
namespace tugline {

/// Calls `work` for each index below `count`. A thread takes the next index when it is free, so a
/// thread that is held up delays the others little.
void parallel_for(int64_t count, c10::function_ref<void(int64_t)> work);

/// How many threads are worth using for `count` items, each of which touches about `cost` numbers.
int64_t useful_threads(int64_t count, int64_t cost);

/// Calls `work(begin, end)` for ranges that cover `count` such items, one for each useful thread.
void parallel_for_ranges(int64_t count, int64_t cost,
                         c10::function_ref<void(int64_t, int64_t)> work);

}  // namespace tugline
