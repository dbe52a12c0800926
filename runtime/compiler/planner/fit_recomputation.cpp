#include "runtime/compiler/planner/fit_recomputation.h"

#include <algorithm>
#include <cmath>

namespace tugline {
namespace {

// The rest of the budget is for the holes between buffers, which the prediction does not know.
constexpr double kPlannedShareOfBudget = 0.97;
constexpr int kBisections = 5;

/// The search for the share of their saved bytes that one rank's stages may keep.
class ShareSearch {
 public:
  ShareSearch(int64_t plain_peak, double goal) : goal_(goal), best_peak_(plain_peak) {}

  bool is_over() const { return is_over_ || (fits() && best_ == 1); }
  double best() const { return best_; }
  double next() const { return is_over() ? best_ : has_tried_ ? (low_ + high_) / 2 : 0; }

  void record(int64_t peak) {
    if (is_over()) return;
    const double tried = next();
    const bool has_fitted = static_cast<double>(peak) <= goal_;
    if (has_fitted || (!fits() && peak < best_peak_)) {
      best_ = tried;
      best_peak_ = peak;
    }
    (has_fitted ? low_ : high_) = tried;
    is_over_ = high_ == 0;
    has_tried_ = true;
  }

 private:
  bool fits() const { return static_cast<double>(best_peak_) <= goal_; }

  double goal_;
  double low_ = 0;
  double high_ = 1;
  double best_ = 1;
  int64_t best_peak_;
  bool has_tried_ = false;
  bool is_over_ = false;
};

}  // namespace

Layout fit_recomputation(Layout layout, const CompiledMemory& plain, int64_t memory_bytes,
                         const std::function<CompiledMemory(const Layout&)>& compile) {
  std::vector<ShareSearch> searches;
  searches.reserve(plain.peak_bytes.size());
  for (const int64_t peak : plain.peak_bytes) {
    // A step that fits as it is stays as it is.
    const double share = peak <= memory_bytes ? 1 : kPlannedShareOfBudget;
    searches.emplace_back(peak, share * static_cast<double>(memory_bytes));
  }
  auto keep = [&](double (ShareSearch::*share_of)() const) {
    layout.saved_bytes_budget.clear();
    for (int stage = 0; stage < layout.stages(); ++stage) {
      const double share = (searches[layout.rank_of[stage]].*share_of)();
      if (share == 1) continue;
      layout.saved_bytes_budget[stage] =
          std::llround(share * static_cast<double>(plain.saved_bytes[stage]));
    }
  };
  // One trial serves all ranks, since a rank's peak hardly depends on what the others recompute.
  for (int trial = 0; trial <= kBisections && !std::ranges::all_of(searches, &ShareSearch::is_over);
       ++trial) {
    keep(&ShareSearch::next);
    const std::vector<int64_t> peaks = compile(layout).peak_bytes;
    for (size_t rank = 0; rank < searches.size(); ++rank) searches[rank].record(peaks[rank]);
  }
  keep(&ShareSearch::best);
  return layout;
}

}  // namespace tugline
