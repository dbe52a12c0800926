#pragma once

/// Marks arithmetic that a CPU loop and a GPU thread share.
#ifdef __CUDACC__
#define TUGLINE_HOST_DEVICE __host__ __device__
#else
#define TUGLINE_HOST_DEVICE
#endif
