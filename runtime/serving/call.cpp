#include "runtime/serving/call.h"

#include <ATen/ops/ones_like.h>
#include <ATen/ops/tensor.h>

#include <span>

#include "runtime/base/error.h"
#include "runtime/serving/signature.h"
#include "runtime/tensor/dtype.h"

namespace tugline {
namespace {

class PlainCall final : public Call {
 public:
  explicit PlainCall(BoundInputs bound) : bound_(std::move(bound)) {}

  std::optional<Iteration> next_iteration() override {
    if (answer.is_done) return std::nullopt;
    Iteration iteration{{}, std::move(bound_.feeds)};
    iteration.header.set_part(bound_.variant);
    return iteration;
  }

  void take(std::vector<at::Tensor> results) override {
    answer.outputs = make_bundle(std::move(results));
    answer.outputs->metas = std::move(bound_.output_labels);
    answer.is_done = true;
  }

 private:
  BoundInputs bound_;
};

at::Tensor as_row(std::span<const int64_t> tokens) {
  return at::tensor(c10::IntArrayRef(tokens.data(), tokens.size()), at::kLong).unsqueeze(0);
}

/// The output of a model without a decoder that holds its logits.
int logits_output(const pb::ExportedModel& model) {
  const auto named = std::ranges::find(model.outputs(), "logits", &pb::TensorSpec::name);
  const auto output = named != model.outputs().end() ? named : model.outputs().begin();
  const pb::TensorSpec& ids = model.inputs(0);
  auto is_a_mask = [](const pb::TensorSpec& input) { return input.name() == "attention_mask"; };
  if (ids.sizes_size() != 2 || !ids.sizes(1).has_free() || !ids.dtype().starts_with("int") ||
      !std::all_of(model.inputs().begin() + 1, model.inputs().end(), is_a_mask) ||
      output->sizes_size() < 2) {
    throw Error(pb::Failure::CONFIG,
                "generate needs a model from token ids [batch, sequence], with no other input but "
                "attention_mask, to logits. This one has ",
                model.inputs_size(), " inputs, of which '", ids.name(), "' is ", describe(ids),
                ", and gives ", describe(*output));
  }
  return static_cast<int>(output - model.outputs().begin());
}

/// The most tokens that the model can read, or 0.
int64_t max_length_of(const pb::ExportedModel& model) {
  if (model.has_decoder()) return model.decoder().max_length();
  const auto& ranges = model.variants().rbegin()->ranges();
  const auto range =
      std::ranges::find(ranges, model.inputs(0).sizes(1).free(), &pb::SizeRange::free);
  return range == ranges.end() ? 0 : range->most();
}

/// With a decoder, the first iteration is the prefill, and each later one decodes a token with the
/// stages' KV caches. Without one, each iteration recomputes the whole sequence.
class Sequence final : public Call {
 public:
  Sequence(const pb::ExportedModel& model, pb::Generation generation)
      : model_(model),
        generation_(std::move(generation)),
        logits_(model.has_decoder() ? 0 : logits_output(model)),
        tokens_(generation_.prompt().begin(), generation_.prompt().end()) {
    if (tokens_.empty()) throw Error(pb::Failure::CONFIG, "the prompt must have a token");
    const int64_t most = max_length_of(model);
    const int64_t wanted = generation_.max_new_tokens();
    if (most == 0 && wanted == 0)
      throw Error(pb::Failure::CONFIG, "the model has no limit of its own, so give max_new_tokens");
    const int64_t room = most - std::ssize(tokens_);
    if (most > 0 && std::max<int64_t>(wanted, 1) > room) {
      throw Error(pb::Failure::CONFIG, "the model takes at most ", most, " tokens, so a prompt of ",
                  tokens_.size(), " leaves room for ", std::max<int64_t>(room, 0), " new ones",
                  wanted > 0 ? cat(", not ", wanted) : "");
    }
    if (wanted == 0) generation_.set_max_new_tokens(room);
    if (generation_.end_tokens().empty()) *generation_.mutable_end_tokens() = model.end_tokens();
    if (generation_.ignores_end_tokens()) generation_.clear_end_tokens();
  }

  std::optional<Iteration> next_iteration() override {
    Iteration iteration;
    if (answer.is_done) {
      iteration.header.set_ends_sequence(true);
      return std::exchange(cached_, 0) > 0 ? std::optional(iteration) : std::nullopt;
    }
    *iteration.header.mutable_sampling() = generation_.sampling();
    iteration.header.set_index(answer.tokens.size());
    iteration.header.set_logits(logits_);
    model_.has_decoder() ? feed_decoder(iteration) : feed_all(iteration);
    return iteration;
  }

  void take(std::vector<at::Tensor> results) override {
    const auto token = results.at(0).item<int64_t>();
    tokens_.push_back(token);
    answer.tokens.push_back(token);
    answer.is_done = std::ssize(answer.tokens) == generation_.max_new_tokens() ||
                     std::ranges::count(generation_.end_tokens(), token) > 0;
  }

 private:
  void feed_decoder(Iteration& iteration) {
    iteration.header.set_part(model_.variants_size());
    iteration.tensors = {as_row(std::span(tokens_).first(cached_)),
                         as_row(std::span(tokens_).subspan(cached_))};
    cached_ = tokens_.size();
  }

  void feed_all(Iteration& iteration) const {
    TensorBundle inputs;
    const at::Tensor ids = as_row(tokens_);
    for (const pb::TensorSpec& input : model_.inputs()) {
      const at::Tensor values = inputs.tensors.empty() ? ids : at::ones_like(ids);
      inputs.tensors.push_back(values.to(parse_dtype(input.dtype())));
      inputs.metas.emplace_back().set_name(input.name());
    }
    BoundInputs bound = bind_inputs(model_, inputs);
    iteration.header.set_part(bound.variant);
    iteration.tensors = std::move(bound.feeds);
  }

  const pb::ExportedModel& model_;
  pb::Generation generation_;
  int logits_;
  /// The prompt and the generated tokens.
  std::vector<int64_t> tokens_;
  /// How many of them the KV cache covers.
  size_t cached_ = 0;
};

}  // namespace

std::unique_ptr<Call> make_run(const pb::ExportedModel& model, const TensorBundle& inputs) {
  return std::make_unique<PlainCall>(bind_inputs(model, inputs));
}

std::unique_ptr<Call> make_sequence(const pb::ExportedModel& model, pb::Generation generation) {
  return std::make_unique<Sequence>(model, std::move(generation));
}

}  // namespace tugline
