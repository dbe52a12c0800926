#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tugline {

/// What this process finds of the libraries, driver and devices that a GPU needs.
struct GpuProbe {
  /// Asks the driver, and loads no other CUDA library.
  static GpuProbe take();

  /// Returns the first reason why that GPU cannot be used, with the remedy, if there is one.
  std::optional<std::string> obstacle(int index) const;

  /// The path of libtorch_cuda.so, if torch has one.
  std::string torch_cuda;
  /// The major CUDA version of libtugline_cuda.so, or 0 if it was not built.
  int built_for = 0;
  /// The newest CUDA that the driver runs, such as 13020 for 13.2, or 0 if there is no driver.
  int driver_version = 0;
  /// Why the driver did not load, or did not start.
  std::string driver_failure;
  /// The compute capability of each device, such as 80.
  std::vector<int> capabilities;
  /// CUDA_VISIBLE_DEVICES.
  std::optional<std::string> visible;
};

}  // namespace tugline
