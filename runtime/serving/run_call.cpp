#include <ATen/ops/empty.h>

#include "runtime/base/error.h"
#include "runtime/serving/call_feeds.h"
#include "runtime/serving/signature.h"

namespace tugline {
namespace {

class PlainCall final : public Call {
 public:
  explicit PlainCall(BoundInputs bound) : bound_(std::move(bound)), rows_(rows_of(bound_.feeds)) {}

  NextStep step() const override { return {.part = bound_.variant, .rows = rows_}; }

  std::vector<at::Tensor> describe(pb::BatchMember& /*member*/, bool may_repeat) override {
    return may_repeat ? copies_of(bound_.feeds) : std::move(bound_.feeds);
  }

  void take(const pb::BatchMember& /*member*/, std::vector<at::Tensor> results) override {
    answer.outputs = make_bundle(std::move(results));
    answer.outputs->metas = std::move(bound_.output_labels);
    answer.is_done = true;
  }

 private:
  BoundInputs bound_;
  int64_t rows_;
};

/// Computes a forward pass for sizes that no variant admits, one row and one token at a time.
class RunByDecoder final : public Call {
 public:
  RunByDecoder(const pb::ExportedModel& model, const TensorBundle& inputs, int64_t cache_tokens)
      : model_(model) {
    pb::ExportedModel signature;
    *signature.mutable_inputs() = model.inputs();
    *signature.mutable_outputs() = model.outputs();
    signature.add_variants();
    BoundInputs bound = bind_inputs(signature, inputs);
    ids_ = bound.feeds[0].to(at::kLong).contiguous();
    labels_ = std::move(bound.output_labels);
    if (bound.feeds.size() > 1 && !bound.feeds[1].all().item<bool>()) {
      throw Error(pb::Failure::CONFIG, "at a length other than its example's, this recurrent model",
                  " takes no padding, and '", kMaskInput, "' has zeros; run each row by itself");
    }
    for (const auto& [most, what] : {std::pair(max_length_of(model), "the model takes"),
                                     std::pair(cache_tokens, "the KV cache holds")}) {
      if (most > 0 && ids_.size(1) > most)
        throw Error(pb::Failure::CONFIG, what, " at most ", most, " tokens, not ", ids_.size(1));
    }
  }

  NextStep step() const override {
    const std::span row(ids_.const_data_ptr<int64_t>() + row_ * ids_.size(1), ids_.size(1));
    return {model_.variants_size(), &model_.decoders(0), row, ids_.size(1)};
  }

  std::vector<at::Tensor> describe(pb::BatchMember& member, bool /*may_repeat*/) override {
    // The scheduler counts on from row to row, and begins again if it has dropped the cache.
    if (member.past() == 0) position_ = 0;
    member.set_past(position_);
    std::vector feeds = decoder_feeds(step().tokens, member);
    // The logits then come back as a forward pass's outputs do.
    member.clear_count();
    return feeds;
  }

  void take(const pb::BatchMember& /*member*/, std::vector<at::Tensor> results) override {
    const at::Tensor logits = results.at(0).flatten();
    if (!logits_.defined())
      logits_ = at::empty({ids_.size(0), ids_.size(1), logits.numel()}, logits.scalar_type());
    logits_[row_][position_].copy_(logits);
    if (++position_ < ids_.size(1)) return;
    position_ = 0;
    if (row_ + 1 < ids_.size(0)) {
      ++row_;
      return;
    }
    answer.outputs = make_bundle({logits_});
    answer.outputs->metas = std::move(labels_);
    answer.is_done = true;
  }

 private:
  const pb::ExportedModel& model_;
  at::Tensor ids_;
  std::vector<pb::TensorMeta> labels_;
  int64_t row_ = 0;
  int64_t position_ = 0;
  at::Tensor logits_;
};

}  // namespace

std::unique_ptr<Call> make_run(const pb::ExportedModel& model, const TensorBundle& inputs,
                               int64_t cache_tokens) {
  try {
    return std::make_unique<PlainCall>(bind_inputs(model, inputs));
  } catch (const Error&) {
    if (!model.runs_by_decoder() || model.decoders().empty()) throw;
  }
  return std::make_unique<RunByDecoder>(model, inputs, cache_tokens);
}

}  // namespace tugline
