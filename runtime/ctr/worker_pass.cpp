#include "runtime/ctr/worker_pass.h"

#include <ATen/ops/from_blob.h>

#include "runtime/tensor/bundle.h"

namespace tugline {

BundlePtr to_bundle(WorkerPass pass) {
  const auto owner = std::make_shared<WorkerPass>(std::move(pass));
  std::vector<at::Tensor> tensors;
  owner->for_each([&]<class T>(PagedArray<T>& array) {
    const at::ScalarType integer = sizeof(T) == sizeof(int64_t) ? at::kLong : at::kInt;
    tensors.push_back(at::from_blob(
        array.data(), {static_cast<int64_t>(array.size())}, [owner](void*) {},
        std::is_same_v<T, float> ? at::kFloat : integer));
  });
  return make_bundle(std::move(tensors));
}

WorkerPassView view_of_pass(const TensorBundle& bundle) {
  WorkerPassView view;
  size_t next = 0;
  view.for_each([&]<class T>(std::span<const T>& array) {
    const at::Tensor& values = bundle.tensors.at(next++);
    array = {static_cast<const T*>(values.const_data_ptr()), values.nbytes() / sizeof(T)};
  });
  return view;
}

}  // namespace tugline
