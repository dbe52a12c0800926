#include "runtime/ctr/pass_cache.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <numeric>
#include <span>

#include "runtime/ctr/bag_math.h"
#include "runtime/sparse/rows.h"

namespace tugline {
namespace {

template <class T>
std::span<const T> take_front(std::span<const T>& rest, int64_t count) {
  return std::exchange(rest, rest.subspan(count)).first(count);
}

void count_shows(const PassStep& step, int64_t slots, float* gradients) {
  const Bags& bags = step.bags;
  for (int64_t bag = 0; bag < step.examples * slots; ++bag, gradients += bags.width) {
    const uint32_t shows = bags.takes_mean && !bags.counts.empty() ? bags.counts[bag] : 1;
    count_show(gradients, bags.width, static_cast<float>(shows), step.labels[bag / slots],
               static_cast<float>(step.global_examples));
  }
}

}  // namespace

PassStep PassStep::take(WorkerPassView& rest, const pb::TrainerOptions& options, int width) {
  const auto fields = take_front(rest.steps, WorkerPassView::kFields);
  const auto requested = take_front(rest.steps, options.worker_ranks_size());
  const auto served = take_front(rest.steps, options.worker_ranks_size());
  const int64_t examples = fields[WorkerPassView::kExamples];
  return {.examples = examples,
          .global_examples = fields[WorkerPassView::kGlobalExamples],
          .requested_from = {requested.begin(), requested.end()},
          .served_to = {served.begin(), served.end()},
          .served = take_front(rest.served, std::reduce(served.begin(), served.end())),
          .bags = {take_front(rest.positions, fields[WorkerPassView::kKeys]),
                   take_front(rest.counts,
                              fields[WorkerPassView::kHasCounts] * examples * options.slots()),
                   options.mean_pooling(), width},
          .labels = take_front(rest.labels, examples),
          .weights = take_front(rest.weights, examples),
          .dense = take_front(rest.dense, examples * options.dense_width())};
}

PassCache::PassCache(const WorkerPassView& pass, const TableClient& source, Communicator& workers,
                     bool trains)
    : table(source),
      group(workers),
      options(table.spec().options()),
      width(row_shape(options).visible),
      keys(at::empty({std::ssize(pass.keys)}, at::kLong)) {
  std::ranges::copy(pass.keys, static_cast<uint64_t*>(keys.mutable_data_ptr()));
  rows = table.take_rows(keys, trains);
}

HostCache::HostCache(const WorkerPassView& pass, const TableClient& source, Communicator& workers,
                     bool trains)
    : PassCache(pass, source, workers, trains),
      slots_(pass.slots),
      merger_(trains ? pass.keys.size() : 0, width) {}

void HostCache::pull(const PassStep& step, const at::Tensor& pooled) {
  const at::Tensor served = at::empty({std::ssize(step.served), width}, at::kFloat);
  read_rows(options, rows.const_data_ptr<float>(), step.served, served.mutable_data_ptr<float>());
  const at::Tensor requested = group.all_to_all(served, step.served_to, step.requested_from);
  pool(step.bags, requested.const_data_ptr<float>(), pooled.mutable_data_ptr<float>());
}

void HostCache::fill(const PassStep& step, const ModelInputs& inputs) const {
  std::ranges::copy(step.dense, inputs.dense.mutable_data_ptr<float>());
  std::ranges::copy(step.labels, inputs.labels.mutable_data_ptr<float>());
  std::ranges::copy(step.weights, inputs.weights.mutable_data_ptr<float>());
}

void HostCache::push(const PassStep& step, const at::Tensor& gradients) {
  if (options.optimizer() == pb::TableOptions::SHOW_CLICK)
    count_shows(step, gradients.size(1), gradients.mutable_data_ptr<float>());
  const at::Tensor own = at::zeros({step.requested(), width}, at::kFloat);
  unpool(step.bags, gradients.const_data_ptr<float>(), own.mutable_data_ptr<float>());
  merger_.merge(step.served,
                group.all_to_all(own, step.requested_from, step.served_to).const_data_ptr<float>());
  update_rows(options, rows.mutable_data_ptr<float>(),
              static_cast<const uint64_t*>(keys.const_data_ptr()), slots_.data(), merger_.indices(),
              merger_.gradients());
}

void HostCache::write_back() const { table.put_rows(keys, rows); }

}  // namespace tugline
