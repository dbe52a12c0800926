#include "runtime/kernels/short_attention.h"

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/kernels/cpu/kernels.h"
#include "runtime/kernels/floats.h"
#include "runtime/kernels/parallel.h"
#include "runtime/kernels/size_limits.h"

namespace tugline {
namespace {

/// A tensor [batch, heads, …] with contiguous rows, as one matrix for each head.
class Heads {
 public:
  Heads() = default;
  explicit Heads(const at::Tensor& tensor)
      : tensor_(tensor.dim() == 3 || tensor.stride(3) == 1 ? tensor : tensor.contiguous()) {}

  const at::Tensor& tensor() const { return tensor_; }

  cpu::MutableMatrix result(int64_t index) const {
    const int64_t heads = tensor_.size(1);
    const int64_t offset = index / heads * tensor_.stride(0) + index % heads * tensor_.stride(1);
    return {tensor_.data_ptr<float>() + offset, tensor_.stride(2), 1};
  }

  cpu::Matrix operator[](int64_t index) const {
    if (!tensor_.defined()) return {};
    return {result(index).data, tensor_.stride(2), 1};
  }

 private:
  at::Tensor tensor_;
};

/// The result is dense, and its dimensions lie in the order of the `example` strides.
Heads new_heads(const at::Tensor& like, c10::IntArrayRef example) {
  std::array dims{2, 1, 0};
  std::ranges::sort(dims, {}, [&](int dim) { return std::pair(example[dim], -dim); });
  std::array<int64_t, 4> strides{1, 1, 1, 1};
  int64_t elements = like.size(3);
  for (const int dim : dims) {
    strides.at(dim) = elements;
    elements *= like.size(dim);
  }
  return Heads(at::detail::empty_strided_cpu(like.sizes(), strides, at::kFloat));
}

/// libtorch takes the other calls, which arise from dynamic sizes.
bool suits_short_attention(const at::Tensor& query, const at::Tensor& key,
                           const at::Tensor& value) {
  return key.size(2) <= kMostKeys && key.sizes() == value.sizes() && query.numel() > 0 &&
         key.numel() > 0 && key.size(0) == query.size(0) && key.size(1) == query.size(1) &&
         key.size(3) == query.size(3);
}

struct AllHeads {
  AllHeads(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, bool is_causal,
           const std::optional<at::Tensor>& given_mask, std::optional<double> scale)
      : queries(query), keys(key), values(value) {
    common.queries = query.size(2);
    common.keys = key.size(2);
    common.width = query.size(3);
    common.scale = static_cast<float>(scale.value_or(1 / std::sqrt(common.width)));
    common.is_causal = is_causal;
    if (!given_mask) return;
    mask = Heads(given_mask->expand({query.size(0), query.size(1), common.queries, common.keys}));
  }

  void for_each(const Heads& outputs, const Heads& logsumexp,
                c10::function_ref<void(const cpu::Head&, int64_t)> work) const {
    const int64_t count = queries.tensor().size(0) * queries.tensor().size(1);
    parallel_for_ranges(count, common.queries * common.keys * 8, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        cpu::Head head = common;
        head.query = queries[i];
        head.key = keys[i];
        head.value = values[i];
        head.mask = mask[i];
        head.output = outputs.result(i);
        head.logsumexp = logsumexp.result(i);
        work(head, i);
      }
    });
  }

  Heads queries, keys, values, mask;
  cpu::Head common{};
};

}  // namespace

std::tuple<at::Tensor, at::Tensor> short_attention(const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value, bool is_causal,
                                                   const std::optional<at::Tensor>& mask,
                                                   std::optional<double> scale,
                                                   c10::IntArrayRef strides) {
  if (!suits_short_attention(query, key, value)) {
    return at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, mask,
                                                           scale);
  }
  const Heads outputs = new_heads(query, strides);
  const Heads logsumexp(new_floats(query.sizes().slice(0, 3)));
  AllHeads(query, key, value, is_causal, mask, scale)
      .for_each(outputs, logsumexp,
                [](const cpu::Head& head, int64_t) { cpu::kernels().attend(head); });
  return {outputs.tensor(), logsumexp.tensor()};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> short_attention_backward(
    const at::Tensor& gradient, const at::Tensor& query, const at::Tensor& key,
    const at::Tensor& value, const at::Tensor& output, const at::Tensor& logsumexp, bool is_causal,
    const std::optional<at::Tensor>& mask, std::optional<double> scale, c10::IntArrayRef strides) {
  if (!suits_short_attention(query, key, value)) {
    return at::_scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, query, key, value, output, logsumexp, 0, is_causal, mask, scale);
  }
  const Heads output_grad(gradient);
  const Heads query_grad = new_heads(query, strides.slice(0, 4));
  const Heads key_grad = new_heads(key, strides.slice(4, 4));
  const Heads value_grad = new_heads(value, strides.slice(8, 4));
  AllHeads(query, key, value, is_causal, mask, scale)
      .for_each(Heads(output), Heads(logsumexp), [&](const cpu::Head& head, int64_t i) {
        cpu::kernels().attend_backward(
            head, {output_grad[i], query_grad.result(i), key_grad.result(i), value_grad.result(i)});
      });
  return {query_grad.tensor(), key_grad.tensor(), value_grad.tensor()};
}

}  // namespace tugline
