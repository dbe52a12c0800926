#include "runtime/kernels/batch_norm.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

/// Calls `work(channel, planes)`, where the planes are that channel's in each image.
void for_each_channel(const at::Tensor& images,
                      c10::function_ref<void(int64_t, const cpu::Planes&)> work) {
  const int64_t channels = images.size(1);
  const int64_t pixels = images.numel() / images.size(0) / channels;
  parallel_for_ranges(channels, images.size(0) * pixels, [&](int64_t begin, int64_t end) {
    for (int64_t channel = begin; channel < end; ++channel)
      work(channel, {channel * pixels, images.size(0), pixels, channels * pixels});
  });
}

/// A tensor with a number for each channel, or a default for all channels if there is none.
class PerChannel {
 public:
  explicit PerChannel(const std::optional<at::Tensor>& tensor, float otherwise = 0)
      : given_(tensor.value_or(at::Tensor())),
        floats_(tensor && is_half(*tensor) ? widened(*tensor) : given_),
        data_(tensor ? floats_.data_ptr<float>() : nullptr),
        stride_(tensor ? floats_.stride(0) : 0),
        otherwise_(otherwise) {}

  float operator[](int64_t channel) const {
    return data_ != nullptr ? data_[channel * stride_] : otherwise_;
  }

  void set(int64_t channel, double value) const {
    if (data_ != nullptr) data_[channel * stride_] = static_cast<float>(value);
  }

  /// A 16-bit tensor gets the values that were set only by this.
  void write_back() const {
    if (!floats_.is_same(given_)) given_.copy_(floats_);
  }

 private:
  at::Tensor given_;
  at::Tensor floats_;
  float* data_;
  int64_t stride_;
  float otherwise_;
};

}  // namespace

std::tuple<at::Tensor, at::Tensor, at::Tensor> normalize_batch(
    const at::Tensor& images, const std::optional<at::Tensor>& weight,
    const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& running_mean,
    const std::optional<at::Tensor>& running_variance, double momentum, double epsilon) {
  const at::Tensor dense = widened(images);
  at::Tensor result = new_floats(dense.sizes());
  at::Tensor means = new_floats({dense.size(1)});
  at::Tensor inverse_deviations = new_floats({dense.size(1)});
  const cpu::Kernels& kernels = cpu::kernels();
  const float* x = floats_of(dense);
  float* normalized = result.mutable_data_ptr<float>();
  const PerChannel weights(weight, 1);
  const PerChannel biases(bias);
  const std::array saved{PerChannel(means), PerChannel(inverse_deviations)};
  const std::array running{PerChannel(running_mean), PerChannel(running_variance)};
  for_each_channel(dense, [&](int64_t channel, const cpu::Planes& planes) {
    const auto count = static_cast<double>(planes.count * planes.size);
    // The second pass is centred on the first one's mean, to avoid cancellation.
    const auto rough = static_cast<float>(kernels.moments(planes, x, 0, x, 0).sum / count);
    const auto [sum, squares] = kernels.moments(planes, x, rough, x, rough);
    const double mean = rough + sum / count;
    const double spread = std::max(squares - sum * sum / count, 0.0);
    saved[0].set(channel, mean);
    saved[1].set(channel, 1 / std::sqrt(spread / count + epsilon));
    running[0].set(channel, momentum * mean + (1 - momentum) * running[0][channel]);
    running[1].set(channel, momentum * spread / (count - 1) + (1 - momentum) * running[1][channel]);
    kernels.affine(planes,
                   {.x = x,
                    .centre = saved[0][channel],
                    .x_factor = saved[1][channel] * weights[channel],
                    .y = x,
                    .y_factor = 0,
                    .offset = biases[channel]},
                   normalized);
  });
  std::ranges::for_each(running, &PerChannel::write_back);
  // As in libtorch, the statistics have the dtype of the parameters.
  const c10::ScalarType dtype =
      weight.value_or(bias.value_or(running_mean.value_or(images))).scalar_type();
  return {narrowed(result, images.scalar_type()), narrowed(means, dtype),
          narrowed(inverse_deviations, dtype)};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> normalize_batch_backward(
    const at::Tensor& gradient, const at::Tensor& images, const std::optional<at::Tensor>& weight,
    const at::Tensor& mean, const at::Tensor& inverse_deviation) {
  const at::Tensor dense = widened(images);
  const at::Tensor output_grad = widened(gradient);
  at::Tensor input_grad = new_floats(dense.sizes());
  at::Tensor weight_grad = new_floats({dense.size(1)});
  at::Tensor bias_grad = new_floats({dense.size(1)});
  const cpu::Kernels& kernels = cpu::kernels();
  const float* x = floats_of(dense);
  const float* dy = floats_of(output_grad);
  float* dx = input_grad.mutable_data_ptr<float>();
  const PerChannel weights(weight, 1);
  const PerChannel means(mean);
  const PerChannel scales(inverse_deviation);
  const PerChannel weight_grads(weight_grad);
  const PerChannel bias_grads(bias_grad);
  for_each_channel(dense, [&](int64_t channel, const cpu::Planes& planes) {
    const auto count = static_cast<double>(planes.count * planes.size);
    const double scale = scales[channel];
    const double factor = scale * weights[channel];
    const auto [sum, dot] = kernels.moments(planes, dy, 0, x, means[channel]);
    weight_grads.set(channel, dot * scale);
    bias_grads.set(channel, sum);
    kernels.affine(planes,
                   {.x = x,
                    .centre = means[channel],
                    .x_factor = static_cast<float>(-dot * scale * scale / count * factor),
                    .y = dy,
                    .y_factor = static_cast<float>(factor),
                    .offset = static_cast<float>(-sum / count * factor)},
                   dx);
  });
  return {narrowed(input_grad, images.scalar_type()), narrowed(weight_grad, mean.scalar_type()),
          narrowed(bias_grad, mean.scalar_type())};
}

}  // namespace tugline
