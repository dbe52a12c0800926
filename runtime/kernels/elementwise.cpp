#include "runtime/kernels/elementwise.h"

#include <algorithm>
#include <array>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/halves.h"
#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

constexpr int64_t kBlockSize = 256;

/// A value's memory: either a whole tensor, or scratch memory that each block reuses.
struct ValueBuffer {
  float* data;
  bool is_whole;
  c10::ScalarType dtype;
  /// For a 16-bit input or output, this is its tensor, and `data` is scratch memory.
  uint16_t* halves = nullptr;
  bool is_read = false;

  float* at(int64_t first) const { return is_whole ? data + first : data; }

  void bind(const at::Tensor& tensor) {
    dtype = tensor.scalar_type();
    is_whole = !is_half(dtype);
    if (is_whole) data = tensor.data_ptr<float>();
    if (!is_whole) halves = halves_of(tensor);
  }

  /// Rounds a step's block of values, and stores it if it is an output.
  void round(const cpu::Kernels& kernels, int64_t first, int64_t count) const {
    std::array<uint16_t, kBlockSize> unstored;  // NOLINT(*-member-init)
    uint16_t* rounded = halves != nullptr ? halves + first : unstored.data();
    kernels.narrow(half_format(dtype), data, rounded, count);
    if (is_read) kernels.widen(half_format(dtype), rounded, data, count);
  }
};

}  // namespace

std::vector<at::Tensor> elementwise(at::TensorList inputs, at::ArrayRef<double> constants,
                                    c10::IntArrayRef steps, c10::IntArrayRef outputs,
                                    c10::IntArrayRef dtypes) {
  const c10::IntArrayRef sizes = inputs.at(0).sizes();
  std::vector<at::Tensor> dense;
  for (const at::Tensor& input : inputs) {
    TORCH_CHECK(input.sizes() == sizes, "sizes ", input.sizes(), " and ", sizes, " differ");
    dense.push_back(input.resolve_neg().contiguous());
  }
  auto dtype_of = [&](int64_t value) { return static_cast<c10::ScalarType>(dtypes.at(value)); };
  std::vector<at::Tensor> results;
  for (const int64_t output : outputs)
    results.emplace_back(at::detail::empty_cpu(sizes, dtype_of(output)));

  const size_t first_step = inputs.size() + constants.size();
  const int64_t count = dense[0].numel();
  const int64_t blocks = (count + kBlockSize - 1) / kBlockSize;
  parallel_for_ranges(blocks, kBlockSize, [&](int64_t begin, int64_t end) {
    std::vector<ValueBuffer> buffers(first_step + steps.size() / 3);
    const at::Tensor scratch = new_floats({std::ssize(buffers), kBlockSize});
    for (int64_t i = 0; i < std::ssize(buffers); ++i)
      buffers[i] = {scratch.mutable_data_ptr<float>() + i * kBlockSize, false, dtype_of(i)};
    for (size_t i = 0; i < dense.size(); ++i) buffers[i].bind(dense[i]);
    for (size_t i = 0; i < constants.size(); ++i)
      std::fill_n(buffers[dense.size() + i].data, kBlockSize, static_cast<float>(constants[i]));
    for (size_t i = 0; i < outputs.size(); ++i) buffers.at(outputs[i]).bind(results[i]);
    for (size_t i = 0; i < steps.size(); i += 3)
      buffers.at(steps[i + 1]).is_read = buffers.at(steps[i + 2]).is_read = true;

    const cpu::Kernels& kernels = cpu::kernels();
    for (int64_t first = begin * kBlockSize; first < end * kBlockSize; first += kBlockSize) {
      const int64_t size = std::min(kBlockSize, count - first);
      for (const ValueBuffer& input : std::span(buffers).first(dense.size())) {
        if (!input.is_whole)
          kernels.widen(half_format(input.dtype), input.halves + first, input.data, size);
      }
      for (size_t i = 0; i < steps.size(); i += 3) {
        const ValueBuffer& result = buffers[first_step + i / 3];
        kernels.apply(static_cast<cpu::Operation>(steps[i]), buffers[steps[i + 1]].at(first),
                      buffers[steps[i + 2]].at(first), result.at(first), size);
        if (is_half(result.dtype)) result.round(kernels, first, size);
      }
    }
  });
  return results;
}

}  // namespace tugline
