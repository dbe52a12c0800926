#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <deque>

#include "runtime/base/error.h"
#include "runtime/serving/call_feeds.h"
#include "runtime/serving/signature.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

/// The output of a model without a decoder that holds its logits.
int logits_output(const pb::ExportedModel& model) {
  const auto named = std::ranges::find(model.outputs(), "logits", &pb::TensorSpec::name);
  const auto output = named != model.outputs().end() ? named : model.outputs().begin();
  if (!takes_token_ids(model) || output->sizes_size() < 2) {
    throw Error(
        pb::Failure::CONFIG,
        "generate needs a model from token ids [batch, sequence] to logits. The first input "
        "of this one, '",
        model.inputs(0).name(), "', is ", describe(model.inputs(0)), ", and it gives ",
        describe(*output));
  }
  return static_cast<int>(output - model.outputs().begin());
}

/// A mask that hides nothing of `first`, the model's first input.
at::Tensor full_mask(const pb::ExportedModel& model, const pb::TensorSpec& mask,
                     const at::Tensor& first) {
  const auto& known = model.inputs(0).sizes();
  std::vector<int64_t> sizes;
  for (const pb::Size& size : mask.sizes()) {
    const auto dim = std::ranges::find(known, size.free(), &pb::Size::free) - known.begin();
    sizes.push_back(size.has_free() && dim < first.dim() ? first.size(dim) : size.fixed());
  }
  return at::ones(sizes, parse_dtype(mask.dtype()));
}

/// An input without a name is the model's first, and so are `ids` unless they are empty. A missing
/// attention mask has ones.
BoundInputs bind_with_ids(const pb::ExportedModel& model, TensorBundle inputs,
                          std::span<const int64_t> ids) {
  const pb::TensorSpec& first = model.inputs(0);
  if (!ids.empty()) {
    inputs.tensors.push_back(as_row(ids).to(parse_dtype(first.dtype())));
    inputs.metas.emplace_back();
  }
  for (pb::TensorMeta& label : inputs.metas) {
    if (label.name().empty()) label.set_name(first.name());
  }
  const auto mask = std::ranges::find(model.inputs(), kMaskInput, &pb::TensorSpec::name);
  const auto given = std::ranges::find(inputs.metas, first.name(), &pb::TensorMeta::name);
  if (mask != model.inputs().end() && given != inputs.metas.end() &&
      std::ranges::count(inputs.metas, kMaskInput, &pb::TensorMeta::name) == 0) {
    inputs.tensors.push_back(full_mask(model, *mask, inputs.tensors[given - inputs.metas.begin()]));
    inputs.metas.emplace_back().set_name(mask->name());
  }
  return bind_inputs(model, inputs);
}

/// Returns the inputs' rows with that index.
TensorBundle item_of(const TensorBundle& inputs, int64_t index) {
  TensorBundle item;
  for (size_t i = 0; i < inputs.tensors.size(); ++i) {
    item.tensors.push_back(inputs.tensors[i].narrow(0, index, 1).clone());
    item.metas.emplace_back().set_name(inputs.metas[i].name());
  }
  return item;
}

/// An encoder runs first, if there is one. A decoder then computes the prompt, and each new token.
/// Without a decoder, each step is a forward pass over the whole sequence.
class Sequence final : public Call {
 public:
  Sequence(const pb::ExportedModel& model, pb::Generation generation, TensorBundle inputs,
           int64_t cache_tokens)
      : model_(model),
        generation_(std::move(generation)),
        tokens_(generation_.prompt().begin(), generation_.prompt().end()) {
    if (model.has_encoder())
      model.has_placeholder_token() ? bind_items(inputs) : bind_encoder(inputs);
    if (tokens_.empty()) throw Error(pb::Failure::CONFIG, "the prompt must have a token");
    prompt_length_ = std::ssize(tokens_);
    // A model that cannot generate is refused before its lengths are looked at.
    const bool has_other_inputs = !model.has_encoder() && !inputs.tensors.empty();
    if (model.decoders().empty() || has_other_inputs) {
      logits_ = logits_output(model);
      other_inputs_ = std::move(inputs);
    }
    settle_length(other_inputs_ ? 0 : cache_tokens);
    if (generation_.end_tokens().empty()) *generation_.mutable_end_tokens() = model.end_tokens();
    if (generation_.ignores_end_tokens()) generation_.clear_end_tokens();
    for (const int64_t token : generation_.generated()) append(token);
    if (other_inputs_ && !answer.is_done)
      passes_.push_back(bind_with_ids(model_, *other_inputs_, tokens_));
    const int64_t vocabulary = other_inputs_ ? 0 : model.decoders(0).vocabulary();
    runs_alone = vocabulary > 0 &&
                 (std::ranges::min(tokens_) < 0 || std::ranges::max(tokens_) >= vocabulary);
  }

  NextStep step() const override {
    const int first_decoder = model_.variants_size();
    if (!passes_.empty()) {
      const int first = other_inputs_ ? 0 : first_decoder + model_.decoders_size();
      return {.part = first + passes_.front().variant, .rows = rows_of(passes_.front().feeds)};
    }
    const auto decoder = std::ranges::find_if(model_.decoders(), [&](const pb::Decoder& each) {
      return each.max_length() == 0 || std::ssize(tokens_) <= each.max_length();
    });
    return {first_decoder + static_cast<int>(decoder - model_.decoders().begin()), &*decoder,
            tokens_, prompt_length_};
  }

  std::vector<at::Tensor> describe(pb::BatchMember& member, bool /*may_repeat*/) override {
    if (other_inputs_ || member.past() + member.count() == std::ssize(tokens_)) {
      const pb::Sampling& sampling = *member.mutable_sampling() = generation_.sampling();
      member.set_index(tokens_.size() - prompt_length_);
      member.set_logits(logits_);
      if (sampling.presence_penalty() != 0 || sampling.frequency_penalty() != 0 ||
          sampling.repetition_penalty() != 0) {
        member.mutable_history()->Assign(tokens_.begin(), tokens_.end());
      }
    }
    if (!passes_.empty()) return passes_.front().feeds;
    if (step().decoder->is_paged()) return {};
    std::vector feeds = decoder_feeds(tokens_, member);
    feeds.insert(feeds.end(), encoded_.begin(), encoded_.end());
    return feeds;
  }

  void take(const pb::BatchMember& member, std::vector<at::Tensor> results) override {
    if (!passes_.empty()) passes_.pop_front();
    if (!member.has_sampling()) {
      encoded_ = model_.has_placeholder_token() ? std::vector{at::cat({encoded_[0], results.at(0)})}
                                                : copies_of(std::move(results));
      return;
    }
    answer.tokens.push_back(member.token());
    if (member.has_logprobs()) answer.logprobs.push_back(member.logprobs());
    append(member.token());
    if (other_inputs_ && !answer.is_done)
      passes_.push_back(bind_with_ids(model_, *other_inputs_, tokens_));
  }

 private:
  void bind_encoder(const TensorBundle& inputs) {
    const pb::ExportedModel& encoder = model_.encoder();
    const std::vector<int64_t> ids =
        inputs.tensors.empty() ? std::exchange(tokens_, {}) : std::vector<int64_t>();
    if (inputs.tensors.empty() && ids.empty()) return;
    passes_.push_back(bind_with_ids(encoder, inputs, ids));
    // As in transformers, a decoder's prompt gets the start tokens unless it has them.
    const auto& start = model_.start_tokens();
    if (tokens_.empty() || (!start.empty() && tokens_[0] != start[0]))
      tokens_.insert(tokens_.begin(), start.begin(), start.end());
  }

  /// Each row of the inputs is an item, such as an image, for some placeholders in the prompt.
  void bind_items(const TensorBundle& inputs) {
    const auto& outputs = model_.encoder().outputs();
    if (outputs.size() != 1 || outputs[0].sizes_size() != 2)
      throw Error(pb::Failure::CONFIG, "the export's encoder does not give embeddings");
    const pb::TensorSpec& embeddings = outputs[0];
    encoded_ = {at::empty({0, embeddings.sizes(1).fixed()}, parse_dtype(embeddings.dtype()))};
    if (inputs.tensors.empty()) return;
    const auto rows = [](const at::Tensor& tensor) {
      return tensor.dim() > 0 ? tensor.size(0) : 0;
    };
    const int64_t items = rows(inputs.tensors[0]), each = embeddings.sizes(0).fixed();
    if (std::ranges::count(inputs.tensors, items, rows) != std::ssize(inputs.tensors))
      throw Error(pb::Failure::CONFIG,
                  "all inputs must have a row for each item, such as an image");
    const int64_t found = std::ranges::count(tokens_, model_.placeholder_token());
    if (found != items * each) {
      throw Error(pb::Failure::CONFIG, "the prompt has ", found, " placeholders (token ",
                  model_.placeholder_token(), "), and the inputs have ", items,
                  " rows, each of which needs ", each);
    }
    for (int64_t i = 0; i < items; ++i)
      passes_.push_back(bind_with_ids(model_.encoder(), item_of(inputs, i), {}));
  }

  void settle_length(int64_t cache_tokens) {
    const int64_t most = max_length_of(model_);
    const int64_t wanted = generation_.max_new_tokens();
    if (most == 0 && wanted == 0)
      throw Error(pb::Failure::CONFIG, "the model has no limit of its own, so give max_new_tokens");
    auto room_within = [&](int64_t limit, const char* what, const char* advice) {
      const int64_t room = limit > 0 ? limit - prompt_length_ : INT64_MAX;
      if (std::max<int64_t>(wanted, 1) <= room) return room;
      throw Error(pb::Failure::CONFIG, what, " at most ", limit, " tokens, so a prompt of ",
                  prompt_length_, " leaves room for ", std::max<int64_t>(room, 0), " new ones",
                  wanted > 0 ? cat(", not ", wanted) : "", advice);
    };
    const int64_t room = room_within(most, "the model takes", "");
    const int64_t cache_room =
        room_within(cache_tokens, "the KV cache holds", "; raise kv_cache_mb");
    if (wanted == 0) generation_.set_max_new_tokens(std::min(room, cache_room));
  }

  void append(int64_t token) {
    tokens_.push_back(token);
    answer.is_done |= std::ssize(tokens_) - prompt_length_ >= generation_.max_new_tokens() ||
                      std::ranges::count(generation_.end_tokens(), token) > 0;
  }

  const pb::ExportedModel& model_;
  pb::Generation generation_;
  /// The prompt and the generated tokens.
  std::vector<int64_t> tokens_;
  int64_t prompt_length_ = 0;
  /// It is set if no decoder is used.
  std::optional<TensorBundle> other_inputs_;
  int logits_ = 0;
  /// The forward passes that are due: the encoder's, or one over the whole sequence.
  std::deque<BoundInputs> passes_;
  std::vector<at::Tensor> encoded_;
};

}  // namespace

std::unique_ptr<Call> make_sequence(const pb::ExportedModel& model, pb::Generation generation,
                                    const TensorBundle& inputs, int64_t cache_tokens) {
  return std::make_unique<Sequence>(model, std::move(generation), inputs, cache_tokens);
}

}  // namespace tugline
