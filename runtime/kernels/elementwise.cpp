#include "runtime/kernels/elementwise.h"

#include <algorithm>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

constexpr int64_t kBlockSize = 256;

/// A value's memory: either a whole tensor, or scratch memory that each block reuses.
struct ValueBuffer {
  float* data;
  bool is_whole;

  float* at(int64_t first) const { return is_whole ? data + first : data; }
};

}  // namespace

std::vector<at::Tensor> elementwise(at::TensorList inputs, at::ArrayRef<double> constants,
                                    c10::IntArrayRef steps, c10::IntArrayRef outputs) {
  const c10::IntArrayRef sizes = inputs.at(0).sizes();
  std::vector<at::Tensor> dense;
  for (const at::Tensor& input : inputs) {
    TORCH_CHECK(input.sizes() == sizes, "sizes ", input.sizes(), " and ", sizes, " differ");
    dense.push_back(input.resolve_neg().contiguous());
  }
  std::vector<at::Tensor> results(outputs.size());
  for (at::Tensor& result : results) result = new_floats(sizes);

  const size_t first_step = inputs.size() + constants.size();
  const int64_t count = dense[0].numel();
  const int64_t blocks = (count + kBlockSize - 1) / kBlockSize;
  parallel_for_ranges(blocks, kBlockSize, [&](int64_t begin, int64_t end) {
    std::vector<ValueBuffer> buffers(first_step + steps.size() / 3);
    const at::Tensor scratch = new_floats({std::ssize(buffers), kBlockSize});
    for (int64_t i = 0; i < std::ssize(buffers); ++i)
      buffers[i] = {scratch.mutable_data_ptr<float>() + i * kBlockSize, false};
    for (size_t i = 0; i < dense.size(); ++i) buffers[i] = {dense[i].data_ptr<float>(), true};
    for (size_t i = 0; i < constants.size(); ++i)
      std::fill_n(buffers[dense.size() + i].data, kBlockSize, static_cast<float>(constants[i]));
    for (size_t i = 0; i < outputs.size(); ++i)
      buffers.at(outputs[i]) = {results[i].mutable_data_ptr<float>(), true};

    const auto apply = cpu::kernels().apply;
    for (int64_t first = begin * kBlockSize; first < end * kBlockSize; first += kBlockSize) {
      for (size_t i = 0; i < steps.size(); i += 3) {
        apply(static_cast<cpu::Operation>(steps[i]), buffers.at(steps[i + 1]).at(first),
              buffers.at(steps[i + 2]).at(first), buffers[first_step + i / 3].at(first),
              std::min(kBlockSize, count - first));
      }
    }
  });
  return results;
}

}  // namespace tugline
