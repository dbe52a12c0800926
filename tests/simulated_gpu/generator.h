#pragma once

#include <ATen/core/Generator.h>

namespace tugline::simulated {

/// It draws the numbers that a CPU generator with its seed would.
at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

/// Returns the CPU generator inside a simulated one. Throws for any other generator.
at::Generator host_generator_of(const at::Generator& generator);

}  // namespace tugline::simulated
