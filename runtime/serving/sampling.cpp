#include "runtime/serving/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "runtime/base/error.h"
#include "runtime/sparse/row_math.h"

namespace tugline {

int64_t choose_token(const at::Tensor& logits, const pb::Sampling& sampling, uint64_t index) {
  const at::Tensor row =
      logits.reshape({-1, logits.size(-1)}).select(0, -1).to(at::kFloat).contiguous();
  const std::span<const float> scores(row.const_data_ptr<float>(), row.numel());
  const float best = row.max().item<float>();
  if (!std::isfinite(best)) throw Error(pb::Failure::OP, "the model's largest logit is ", best);
  if (sampling.temperature() == 0) return std::ranges::find(scores, best) - scores.begin();

  std::vector<int32_t> tokens(scores.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  auto is_likelier = [&](int32_t a, int32_t b) {
    return std::pair(scores[a], b) > std::pair(scores[b], a);
  };
  if (sampling.top_k() > 0 && sampling.top_k() < std::ssize(tokens)) {
    std::ranges::partial_sort(tokens, tokens.begin() + sampling.top_k(), is_likelier);
    tokens.resize(sampling.top_k());
  } else if (sampling.top_p() < 1) {
    std::ranges::sort(tokens, is_likelier);
  }
  std::vector<double> mass;
  mass.reserve(tokens.size());
  double total = 0;
  for (const int32_t token : tokens)
    mass.push_back(total += std::exp((scores[token] - best) / sampling.temperature()));
  const double kept = *std::ranges::lower_bound(mass, sampling.top_p() * total);
  const double drawn = KeyedRandom(sampling.seed(), index).next() * kept;
  return tokens[std::ranges::lower_bound(mass, drawn) - mass.begin()];
}

}  // namespace tugline
