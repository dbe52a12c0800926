#include "runtime/kernels/guard.h"

#include <algorithm>
#include <span>

#include "runtime/base/error.h"

namespace tugline {

void guard(const at::Tensor& value, const at::Tensor& expected, std::string_view message) {
  const auto bytes_of = [](const at::Tensor& dense) {
    return std::span(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  };
  const at::Tensor dense = value.cpu().resolve_conj().resolve_neg().contiguous();
  if (!std::ranges::equal(bytes_of(dense), bytes_of(expected.cpu()))) {
    throw Error(pb::Failure::CAPTURE, message);
  }
}

}  // namespace tugline
