#include "runtime/train/state_parts.h"

#include <ATen/ops/empty_permuted.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "runtime/exec/optimizer_ops.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/stored.h"

namespace tugline {
namespace {

/// Copies a part's values to their places in the whole.
void put_part(const StatePart& part, const at::Tensor& values, const at::Tensor& whole) {
  const int64_t first_row = part.rows ? part.rows->first : 0;
  const int dim = part.slice ? part.slice->dim() : 0;
  if (!part.slice)
    return static_cast<void>(whole.narrow(0, first_row, values.size(0)).copy_(values));
  const at::Tensor target = dim == 0 ? whole : whole.narrow(0, first_row, values.size(0));
  // This is where the range begins in the values. Rows that other replicas hold come before 0.
  int64_t at = dim == 0 ? -first_row : 0;
  for (const pb::Slice::Range& range : part.slice->ranges()) {
    const int64_t begin = std::max<int64_t>(at, 0);
    const int64_t length = std::min(at + range.end() - range.begin(), values.size(dim)) - begin;
    if (length > 0)
      target.narrow(dim, range.begin() + begin - at, length)
          .copy_(values.narrow(dim, begin, length));
    at += range.end() - range.begin();
  }
}

at::Tensor join(const TiledState& state, std::vector<at::Tensor> values) {
  if (values.size() == 1) return values[0];
  std::vector<StatePart> parts;
  std::vector<at::Tensor> held;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].defined() || values[i].numel() == 0) continue;
    parts.push_back(state.parts[i]);
    held.push_back(values[i]);
  }
  if (held.empty()) return values[0];
  if (state.name.ends_with(kNormSuffix)) return at::linalg_vector_norm(at::stack(held));
  std::vector<int64_t> order(state.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return held[0].stride(dim); });
  at::Tensor whole = at::empty_permuted(state.sizes, order, held[0].options());
  for (size_t i = 0; i < held.size(); ++i) put_part(parts[i], held[i], whole);
  return whole;
}

}  // namespace

at::Tensor StatePart::of(const at::Tensor& whole) const {
  const at::Tensor sliced = slice ? slice_of(whole, *slice) : whole;
  return rows ? sliced.slice(0, rows->first, rows->second) : sliced;
}

RankCommands fetch_parts(const std::vector<TiledState>& state) {
  std::map<int, pb::Command> by_rank;
  for (const TiledState& each : state) {
    for (const StatePart& part : each.parts)
      by_rank[part.rank].mutable_fetch()->add_names(each.name);
  }
  RankCommands commands;
  for (auto& [rank, command] : by_rank) commands.push_back({rank, std::move(command), nullptr});
  return commands;
}

std::vector<at::Tensor> join_parts(const std::vector<TiledState>& state,
                                   const std::vector<BundlePtr>& answers) {
  std::vector<size_t> taken(answers.size());
  std::vector<at::Tensor> tensors;
  tensors.reserve(state.size());
  for (const TiledState& each : state) {
    std::vector<at::Tensor> values;
    values.reserve(each.parts.size());
    for (const StatePart& part : each.parts)
      values.push_back(answers[part.rank]->tensors.at(taken[part.rank]++));
    tensors.push_back(join(each, std::move(values)));
  }
  return tensors;
}

}  // namespace tugline
