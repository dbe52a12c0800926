#include "runtime/serving/sampling.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/kernels/cpu/kernels.h"
#include "runtime/sparse/row_math.h"

namespace tugline {
namespace {

using Scores = std::span<const float>;

float largest_of(Scores scores) {
  // Counting has no early exit, and so becomes vector instructions.
  const bool has_nan = std::ranges::count_if(scores, [](float x) { return std::isnan(x); }) > 0;
  const float best = has_nan ? NAN : cpu::kernels().maximum(scores.data(), std::ssize(scores));
  if (!std::isfinite(best)) throw Error(pb::Failure::OP, "the model's largest logit is ", best);
  return best;
}

/// Of equal scores, the lower token comes first.
auto by_score(Scores scores) {
  return
      [scores](int32_t a, int32_t b) { return std::pair(scores[a], b) > std::pair(scores[b], a); };
}

std::vector<int32_t> all_tokens(Scores scores) {
  std::vector<int32_t> tokens(scores.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

std::vector<int32_t> likeliest(Scores scores, int64_t count) {
  std::vector<int32_t> tokens = all_tokens(scores);
  count = std::min(count, std::ssize(tokens));
  std::ranges::partial_sort(tokens, tokens.begin() + count, by_score(scores));
  tokens.resize(count);
  return tokens;
}

std::vector<float> with_penalties(Scores logits, const pb::BatchMember& member) {
  const pb::Sampling& sampling = member.sampling();
  std::vector<float> scores(logits.begin(), logits.end());
  for (int i = 0; i < std::min(sampling.biased_tokens_size(), sampling.biases_size()); ++i) {
    const int64_t token = sampling.biased_tokens(i);
    if (token < 0 || token >= std::ssize(scores)) {
      throw Error(pb::Failure::CONFIG, "logit_bias has the token ", token, ", and the model has ",
                  scores.size(), " tokens");
    }
    scores[token] += static_cast<float>(sampling.biases(i));
  }
  // For each token of the sequence, how often it was generated.
  std::map<int64_t, int> counts;
  const int64_t prompt_length = member.history_size() - static_cast<int64_t>(member.index());
  for (int i = 0; i < member.history_size(); ++i)
    counts[member.history(i)] += i >= prompt_length ? 1 : 0;
  const auto repetition = static_cast<float>(sampling.repetition_penalty());
  for (const auto& [token, count] : counts) {
    if (token < 0 || token >= std::ssize(scores)) continue;
    float& score = scores[token];
    if (repetition > 0) score = score < 0 ? score * repetition : score / repetition;
    if (count > 0)
      score -=
          static_cast<float>(sampling.presence_penalty() + count * sampling.frequency_penalty());
  }
  return scores;
}

int64_t draw(Scores scores, float best, const pb::Sampling& sampling, uint64_t index) {
  const auto temperature = static_cast<float>(std::max(sampling.temperature(), 1e-30));
  std::vector<float> weights(scores.size());
  std::ranges::transform(scores, weights.begin(),
                         [&](float x) { return (x - best) / temperature; });
  double total =
      cpu::kernels().exponentiate(weights.data(), std::ssize(weights), 0, 1, weights.data());
  const bool has_top_k = sampling.top_k() > 0 && sampling.top_k() < std::ssize(scores);
  std::vector<int32_t> tokens =
      has_top_k ? likeliest(scores, sampling.top_k()) : all_tokens(scores);
  const bool has_nucleus = !has_top_k && sampling.top_p() < 1;
  if (has_nucleus) {
    // Together, the tokens below this weight cannot make up what the nucleus leaves out.
    const double least = (1 - sampling.top_p()) * total / static_cast<double>(scores.size());
    std::erase_if(tokens, [&](int32_t token) { return weights[token] < std::min(least, 1.0); });
    std::ranges::sort(tokens, by_score(scores));
  }
  std::vector<double> mass;
  mass.reserve(tokens.size());
  double sum = 0;
  for (const int32_t token : tokens) mass.push_back(sum += weights[token]);
  total = has_nucleus ? total : sum;
  const double kept = *std::ranges::lower_bound(mass, std::min(sampling.top_p() * total, sum));
  // A token without weight is never the first to reach a positive mass.
  const double drawn = std::max(KeyedRandom(sampling.seed(), index).next() * kept, 1e-300);
  return tokens[std::ranges::lower_bound(mass, drawn) - mass.begin()];
}

void add_logprobs(Scores logits, float best, pb::BatchMember& member) {
  const float total =
      cpu::kernels().exponentiate(logits.data(), std::ssize(logits), best, 1, nullptr);
  auto logprob_of = [&](int64_t token) { return logits[token] - best - std::log(total); };
  pb::TokenLogprobs& logprobs = *member.mutable_logprobs();
  logprobs.set_logprob(logprob_of(member.token()));
  for (const int32_t token : likeliest(logits, std::max(member.sampling().logprobs(), 0))) {
    logprobs.add_top_tokens(token);
    logprobs.add_top_logprobs(logprob_of(token));
  }
}

}  // namespace

void choose_token(Scores logits, pb::BatchMember& member) {
  const pb::Sampling& sampling = member.sampling();
  const float best_logit = largest_of(logits);
  const bool has_penalties = !member.history().empty() || !sampling.biases().empty();
  const std::vector<float> changed =
      has_penalties ? with_penalties(logits, member) : std::vector<float>();
  const Scores scores = has_penalties ? changed : logits;
  const float best = has_penalties ? largest_of(scores) : best_logit;
  member.set_token(sampling.temperature() == 0 ? std::ranges::find(scores, best) - scores.begin()
                                               : draw(scores, best, sampling, member.index()));
  if (sampling.has_logprobs()) add_logprobs(logits, best_logit, member);
}

}  // namespace tugline
