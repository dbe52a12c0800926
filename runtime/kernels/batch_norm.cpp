#include "runtime/kernels/batch_norm.h"

#include <cmath>

#include "runtime/kernels/floats.h"
#include "runtime/vector/kernels.h"

namespace tugline {
namespace {

/// Calls `work(channel, planes)`, where the planes are that channel's in each image.
void for_each_channel(const at::Tensor& images,
                      c10::function_ref<void(int64_t, const vector::Planes&)> work) {
  const int64_t channels = images.size(1);
  const int64_t pixels = images.numel() / images.size(0) / channels;
  share_ranges(channels, images.size(0) * pixels, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel)
      work(channel, {channel * pixels, images.size(0), pixels, channels * pixels});
  });
}

float& entry_of(const at::Tensor& vector, int64_t index) {
  return vector.data_ptr<float>()[index * vector.stride(0)];
}

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor> normalize_batch(
    const at::Tensor& images, const std::optional<at::Tensor>& weight,
    const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& running_mean,
    const std::optional<at::Tensor>& running_variance, double momentum, double epsilon) {
  const at::Tensor dense = images.contiguous();
  at::Tensor result = new_floats(dense.sizes());
  at::Tensor means = new_floats({dense.size(1)});
  at::Tensor inverse_deviations = new_floats({dense.size(1)});
  const vector::Kernels& loops = vector::kernels();
  const float* x = floats_of(dense);
  for_each_channel(dense, [&](int64_t channel, const vector::Planes& planes) {
    auto follow = [&](const std::optional<at::Tensor>& running, double latest) {
      if (!running) return;
      float& entry = entry_of(*running, channel);
      entry = static_cast<float>(momentum * latest + (1 - momentum) * entry);
    };
    const auto count = static_cast<double>(planes.count * planes.size);
    // The second pass is around the first one's mean, so that nothing cancels.
    const auto rough = static_cast<float>(loops.moments(planes, x, 0, x, 0).sum / count);
    const auto [sum, squares] = loops.moments(planes, x, rough, x, rough);
    const double mean = rough + sum / count;
    const double spread = std::max(squares - sum * sum / count, 0.0);
    const auto inverse_deviation = static_cast<float>(1 / std::sqrt(spread / count + epsilon));
    entry_of(means, channel) = static_cast<float>(mean);
    entry_of(inverse_deviations, channel) = inverse_deviation;
    follow(running_mean, mean);
    follow(running_variance, spread / (count - 1));
    loops.mix(planes,
              {.x = x,
               .centre = static_cast<float>(mean),
               .x_factor = inverse_deviation * (weight ? entry_of(*weight, channel) : 1),
               .y = x,
               .y_factor = 0,
               .offset = bias ? entry_of(*bias, channel) : 0},
              result.mutable_data_ptr<float>());
  });
  return {result, means, inverse_deviations};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> normalize_batch_backward(
    const at::Tensor& gradient, const at::Tensor& images, const std::optional<at::Tensor>& weight,
    const at::Tensor& mean, const at::Tensor& inverse_deviation) {
  const at::Tensor dense = images.contiguous();
  const at::Tensor of_result = gradient.contiguous();
  at::Tensor of_images = new_floats(dense.sizes());
  at::Tensor of_weight = new_floats({dense.size(1)});
  at::Tensor of_bias = new_floats({dense.size(1)});
  const vector::Kernels& loops = vector::kernels();
  for_each_channel(dense, [&](int64_t channel, const vector::Planes& planes) {
    const auto count = static_cast<double>(planes.count * planes.size);
    const float centre = entry_of(mean, channel);
    const double scale = entry_of(inverse_deviation, channel);
    const double factor = scale * (weight ? entry_of(*weight, channel) : 1);
    const auto [sum, along] =
        loops.moments(planes, floats_of(of_result), 0, floats_of(dense), centre);
    entry_of(of_weight, channel) = static_cast<float>(along * scale);
    entry_of(of_bias, channel) = static_cast<float>(sum);
    loops.mix(planes,
              {.x = floats_of(dense),
               .centre = centre,
               .x_factor = static_cast<float>(-along * scale * scale / count * factor),
               .y = floats_of(of_result),
               .y_factor = static_cast<float>(factor),
               .offset = static_cast<float>(-sum / count * factor)},
              of_images.mutable_data_ptr<float>());
  });
  return {of_images, of_weight, of_bias};
}

}  // namespace tugline
