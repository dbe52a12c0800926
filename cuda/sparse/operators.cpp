// The sparse kernels as torch operators, which is how the runtime reaches them without linking
// against CUDA. With TUGLINE_SPARSE_ON_HOST they are the kernels' host form, for a simulated GPU.
// Indices are int32 and keys int64, with the bits of their unsigned types.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <algorithm>
#include <memory>

#include "cuda/sparse/kernels.h"

#ifdef TUGLINE_SPARSE_ON_HOST
#include <unistd.h>

#include "cuda/sparse/kernels.cu"
#else
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#endif

namespace tugline::sparse_operators {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<at::Tensor>;

#ifdef TUGLINE_SPARSE_ON_HOST

constexpr c10::DispatchKey kBackend = c10::DispatchKey::CPU;

CUstream_st* current_stream() { return nullptr; }

int64_t free_bytes(c10::Device /*device*/) {
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

#else

constexpr c10::DispatchKey kBackend = c10::DispatchKey::CUDA;

CUstream_st* current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

int64_t free_bytes(c10::Device device) {
  const c10::DeviceGuard guard(device);
  // What torch keeps for reuse does not count as free.
  c10::cuda::CUDACachingAllocator::emptyCache();
  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return static_cast<int64_t>(free);
}

#endif

/// The current stream of a tensor's device, with scratch memory for `count` items. The allocator
/// gives that memory only to later work on the same stream.
class Launch {
 public:
  explicit Launch(const Tensor& tensor, size_t count = 0) : guard_(tensor.device()) {
    constexpr size_t kScratchAlignment = 256;
    const size_t needed = gpu::scratch_bytes(count);
    size_t bytes = needed + kScratchAlignment;
    scratch_ = at::empty({static_cast<int64_t>(bytes)}, tensor.options().dtype(at::kByte));
    void* start = scratch_.mutable_data_ptr();
    std::align(kScratchAlignment, needed, start, bytes);
    queue_ = {current_stream(), start, bytes};
  }

  const gpu::Queue& queue() const { return queue_; }

 private:
  c10::DeviceGuard guard_;
  Tensor scratch_;
  gpu::Queue queue_{};
};

template <class T>
T* values_of(const Tensor& tensor) {
  TORCH_CHECK(tensor.is_contiguous() && tensor.itemsize() == sizeof(T) &&
                  tensor.is_floating_point() == std::is_floating_point_v<T>,
              "a sparse kernel got a tensor of the wrong dtype or layout");
  return static_cast<T*>(tensor.data_ptr());
}

size_t count_of(const Tensor& tensor) { return static_cast<size_t>(tensor.numel()); }
int width_of(const Tensor& tensor) { return static_cast<int>(tensor.size(-1)); }

gpu::Rows rows_of(const Tensor& rows, int64_t optimizer, int64_t dim) {
  return {static_cast<gpu::Optimizer>(optimizer),
          static_cast<int>(dim),
          {},
          static_cast<size_t>(rows.size(0)),
          values_of<float>(rows),
          nullptr,
          nullptr};
}

/// `pooled` has a row for each bag, and perhaps more.
gpu::Bags bags_of(const Tensor& positions, const MaybeTensor& counts, bool takes_mean,
                  const Tensor& pooled) {
  const size_t bags = count_of(counts.value_or(positions));
  TORCH_CHECK(bags * width_of(pooled) <= count_of(pooled), "there are more bags than pooled rows");
  return {values_of<uint32_t>(positions),
          count_of(positions),
          counts ? values_of<uint32_t>(*counts) : nullptr,
          bags,
          takes_mean,
          width_of(pooled)};
}

void read_rows(const Tensor& rows, int64_t optimizer, int64_t dim, const Tensor& indices,
               const Tensor& out) {
  gpu::read_rows(Launch(rows).queue(), rows_of(rows, optimizer, dim), values_of<uint32_t>(indices),
                 count_of(indices), values_of<float>(out));
}

void pool(const Tensor& positions, const MaybeTensor& counts, bool takes_mean, const Tensor& rows,
          const Tensor& pooled) {
  const gpu::Bags bags = bags_of(positions, counts, takes_mean, pooled);
  gpu::pool(Launch(pooled, bags.bags).queue(), bags, values_of<float>(rows),
            values_of<float>(pooled));
}

void count_shows(const Tensor& positions, const MaybeTensor& counts, bool takes_mean,
                 const Tensor& labels, int64_t global_examples, const Tensor& gradients) {
  gpu::count_shows(Launch(gradients).queue(), bags_of(positions, counts, takes_mean, gradients),
                   static_cast<int>(gradients.size(1)), values_of<float>(labels), global_examples,
                   values_of<float>(gradients));
}

void unpool(const Tensor& positions, const MaybeTensor& counts, bool takes_mean,
            const Tensor& gradients, const Tensor& out) {
  const gpu::Bags bags = bags_of(positions, counts, takes_mean, gradients);
  gpu::unpool(Launch(out, std::max(bags.keys, bags.bags)).queue(), bags,
              values_of<float>(gradients), out.size(0), values_of<float>(out));
}

void merge_gradients(const Tensor& indices, int64_t rows, const Tensor& gradients,
                     const Tensor& merged_indices, const Tensor& merged) {
  gpu::merge_gradients(Launch(merged, count_of(indices)).queue(), values_of<uint32_t>(indices),
                       count_of(indices), rows, values_of<float>(gradients), width_of(gradients),
                       values_of<uint32_t>(merged_indices), values_of<float>(merged));
}

void update_rows(const Tensor& rows, int64_t optimizer, int64_t dim, double lr,
                 double initial_range, int64_t seed, const Tensor& keys, const Tensor& slots,
                 const Tensor& indices, const Tensor& gradients) {
  gpu::Rows cache = rows_of(rows, optimizer, dim);
  cache.settings = {static_cast<float>(lr), static_cast<float>(initial_range),
                    static_cast<uint64_t>(seed)};
  cache.keys = values_of<uint64_t>(keys);
  cache.slots = values_of<int32_t>(slots);
  gpu::update_rows(Launch(rows).queue(), cache, values_of<uint32_t>(indices), count_of(indices),
                   values_of<float>(gradients));
}

void add_scores(const Tensor& logits, const Tensor& labels, const Tensor& weights, int64_t buckets,
                const Tensor& tally, const Tensor& first_nan) {
  const gpu::Tally counts{static_cast<int>(buckets), values_of<double>(tally),
                          values_of<int64_t>(first_nan)};
  TORCH_CHECK(count_of(tally) == gpu::Tally::size(counts.buckets),
              "the histogram has the wrong number of buckets");
  gpu::add_scores(Launch(tally, count_of(logits)).queue(), values_of<float>(logits),
                  values_of<float>(labels), values_of<float>(weights), count_of(logits), counts);
}

int64_t pass_bytes(c10::Device device, int64_t optimizer, int64_t dim, int64_t rows,
                   int64_t step_bytes, int64_t keys, int64_t bags, int64_t wanted, int64_t served) {
  const c10::DeviceGuard guard(device);
  const auto size = [](int64_t count) { return static_cast<size_t>(count); };
  return static_cast<int64_t>(
      gpu::pass_bytes({static_cast<gpu::Optimizer>(optimizer), static_cast<int>(dim), size(rows),
                       size(step_bytes), size(keys), size(bags), size(wanted), size(served)}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tugline_gpu, library) {
  const auto define = [&](const std::string& schema, auto* kernel) {
    library.def(schema.c_str(), torch::dispatch(kBackend, kernel));
  };
  const std::string cache = "int optimizer, int dim, ";
  const std::string bags = "(Tensor positions, Tensor? counts, bool takes_mean, ";
  define("read_rows(Tensor rows, " + cache + "Tensor indices, Tensor(a!) out) -> ()", read_rows);
  define("pool" + bags + "Tensor rows, Tensor(a!) pooled) -> ()", pool);
  define("count_shows" + bags + "Tensor labels, int global_examples, Tensor(a!) gradients) -> ()",
         count_shows);
  define("unpool" + bags + "Tensor gradients, Tensor(a!) out) -> ()", unpool);
  define(
      "merge_gradients(Tensor indices, int rows, Tensor gradients, Tensor(a!) merged_indices, "
      "Tensor(b!) merged) -> ()",
      merge_gradients);
  define("update_rows(Tensor(a!) rows, " + cache +
             "float lr, float initial_range, int seed, Tensor keys, Tensor slots, "
             "Tensor indices, Tensor gradients) -> ()",
         update_rows);
  define(
      "add_scores(Tensor logits, Tensor labels, Tensor weights, int buckets, Tensor(a!) tally, "
      "Tensor(b!) first_nan) -> ()",
      add_scores);
  // These two take no tensor, and so have no backend.
  library.def("free_bytes(Device device) -> int", free_bytes);
  library.def(
      "pass_bytes(Device device, int optimizer, int dim, int rows, int step_bytes, int keys, "
      "int bags, int wanted, int served) -> int",
      pass_bytes);
}

}  // namespace tugline::sparse_operators
