#include "runtime/serving/call_feeds.h"

#include <ATen/ops/tensor.h>

namespace tugline {

int64_t rows_of(const std::vector<at::Tensor>& feeds) {
  int64_t rows = 1;
  for (const at::Tensor& feed : feeds) {
    const int64_t numbers_in_a_row = feed.is_floating_point() ? 1024 : 1;
    rows = std::max({rows, feed.dim() > 0 ? feed.size(0) : 1, feed.numel() / numbers_in_a_row});
  }
  return rows;
}

std::vector<at::Tensor> copies_of(std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors) tensor = tensor.clone();
  return tensors;
}

at::Tensor as_row(std::span<const int64_t> tokens) {
  return at::tensor(c10::IntArrayRef(tokens.data(), tokens.size()), at::kLong).unsqueeze(0);
}

std::vector<at::Tensor> decoder_feeds(std::span<const int64_t> tokens,
                                      const pb::BatchMember& member) {
  return {as_row(tokens.first(member.past())),
          as_row(tokens.subspan(member.past(), member.count()))};
}

bool takes_token_ids(const pb::ExportedModel& model) {
  const pb::TensorSpec& ids = model.inputs(0);
  return ids.sizes_size() == 2 && ids.sizes(1).has_free() && ids.dtype().starts_with("int");
}

int64_t max_length_of(const pb::ExportedModel& model) {
  if (!model.decoders().empty()) return model.decoders().rbegin()->max_length();
  if (!takes_token_ids(model)) return 0;
  int64_t most = 0;
  for (const pb::Variant& variant : model.variants()) {
    const auto& ranges = variant.ranges();
    const auto range =
        std::ranges::find(ranges, model.inputs(0).sizes(1).free(), &pb::SizeRange::free);
    if (range == ranges.end() || !range->has_most()) return 0;
    most = std::max(most, range->most());
  }
  return most;
}

}  // namespace tugline
