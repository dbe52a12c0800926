#include "runtime/kernels/transformer.h"

#include <array>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"

namespace tugline {
namespace {

/// The rows of a tensor that broadcasts to four dimensions.
class BroadcastRows {
 public:
  BroadcastRows(const at::Tensor& tensor, c10::IntArrayRef sizes)
      : tensor_(tensor.stride(-1) == 1 ? tensor : tensor.contiguous()), data_(floats_of(tensor_)) {
    TORCH_CHECK(tensor.dim() <= 4 && tensor.size(-1) == sizes[3], "sizes ", tensor.sizes(),
                " do not broadcast to ", sizes);
    for (int64_t back = 2; back <= tensor.dim(); ++back) {
      if (tensor.size(-back) == 1) continue;
      TORCH_CHECK(tensor.size(-back) == sizes[4 - back], "sizes ", tensor.sizes(),
                  " do not broadcast to ", sizes);
      strides_.at(4 - back) = tensor_.stride(-back);
    }
  }

  const float* row(int64_t i, int64_t j, int64_t k) const {
    return data_ + i * strides_[0] + j * strides_[1] + k * strides_[2];
  }

 private:
  at::Tensor tensor_;
  const float* data_;
  std::array<int64_t, 3> strides_{};
};

}  // namespace

at::Tensor rms_normalize(const at::Tensor& x, const std::optional<at::Tensor>& weight,
                         double epsilon) {
  const int64_t width = x.size(-1);
  TORCH_CHECK(!weight || (weight->numel() == width && weight->is_contiguous()),
              "the weight of an RMS norm does not fit sizes ", x.sizes());
  if (x.numel() == 0 || x.stride(-1) != 1) {
    const at::Tensor normal = x.mul(x.square().mean(-1, true).add(epsilon).rsqrt());
    return weight ? normal.mul(*weight) : normal;
  }
  const at::Tensor dense = x.is_non_overlapping_and_dense() ? x : x.clone();
  at::Tensor result = at::detail::empty_strided_cpu(dense.sizes(), dense.strides(), at::kFloat);
  const float* rows = floats_of(dense);
  const float* factors = weight ? floats_of(*weight) : nullptr;
  float* output = result.mutable_data_ptr<float>();
  parallel_for_ranges(x.numel() / width, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * width; i < end * width; i += width)
      cpu::kernels().rms_normalize(rows + i, factors, static_cast<float>(epsilon), output + i,
                                   width);
  });
  return result;
}

at::Tensor rotary(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  TORCH_CHECK(x.dim() == 4 && x.size(3) % 2 == 0, "sizes ", x.sizes(), " cannot be rotated");
  const c10::IntArrayRef sizes = x.sizes();
  const BroadcastRows rows(x, sizes), cosines(cos, sizes), sines(sin, sizes);
  at::Tensor result = new_floats(sizes);
  float* output = result.mutable_data_ptr<float>();
  parallel_for_ranges(sizes[0] * sizes[1], sizes[2] * sizes[3], [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const int64_t i = plane / sizes[1], j = plane % sizes[1];
      for (int64_t k = 0; k < sizes[2]; ++k) {
        cpu::kernels().rotate_halves(rows.row(i, j, k), cosines.row(i, j, k), sines.row(i, j, k),
                                     output + (plane * sizes[2] + k) * sizes[3], sizes[3] / 2);
      }
    }
  });
  return result;
}

}  // namespace tugline
