// This is the only CUDA source, since each one that includes CUB takes seconds to compile.
#include "cuda/sparse/bag_kernels.h"
#include "cuda/sparse/kernels.h"
#include "cuda/sparse/key_kernels.h"
#include "cuda/sparse/row_kernels.h"
#include "cuda/sparse/score_kernels.h"

namespace tugline::gpu {
namespace {

void require_at_least(const char* name, int64_t value, int64_t least) {
  if (value >= least) return;
  throw std::invalid_argument(std::string("a sparse kernel's ") + name + " is " +
                              std::to_string(value) + ", and must be at least " +
                              std::to_string(least));
}

template <class Work>
auto with_rule(Optimizer optimizer, int dim, const Work& work) {
  require_at_least("dim", dim, 1);
  if (optimizer == Optimizer::kSgd) return work(SgdRule());
  if (optimizer == Optimizer::kAdagrad) return work(AdagradRule());
  if (optimizer == Optimizer::kAdam) return work(AdamRule());
  return work(ShowClickRule());
}

struct Widths {
  int stored;
  int visible;
};

Widths widths_of(Optimizer optimizer, int dim) {
  return with_rule(optimizer, dim, [=](auto rule) {
    return Widths{rule.stored(dim), rule.visible(dim)};
  });
}

/// Returns where each bag's keys end, or null if each bag has one key.
const uint32_t* find_ends(const Queue& queue, const Scratch& scratch, const Bags& bags) {
  require_at_least("width", bags.width, 1);
  if (bags.counts == nullptr) {
    require_at_least("count of keys", narrow(bags.keys), narrow(bags.bags));
    return nullptr;
  }
  running_sums(queue, scratch.workspace, bags.counts, narrow(bags.bags), scratch.sums);
  return scratch.sums;
}

void sum_gradients(const Queue& queue, const Runs& runs, const float* terms,
                   const uint32_t* shared_by, int width, float* sums, bool stores_by_row) {
  const auto sum = [&](auto floats) {
    sum_runs(queue, runs,
             Gradients<decltype(floats)::value>{terms, shared_by, width, sums, stores_by_row});
  };
  with_pack(sum, width, terms, sums);
}

template <class Rule>
void update_by(Rule /*rule*/, const Queue& queue, const Rows& rows, const uint32_t* indices,
               size_t count, const float* gradients) {
  const auto update = [&](auto floats) {
    launch_over_rows(queue, indices, count, rows.dim,
                     UpdateColumns<Rule, decltype(floats)::value>{rows, gradients});
  };
  if constexpr (Rule::stored(0) == 0) {
    with_pack(update, rows.dim, rows.values, gradients);
  } else {
    // The scalars misalign the rows for wide packs.
    update(std::integral_constant<int, 1>());
    launch(queue, count, UpdateScalars<Rule>{rows, indices});
  }
}

void update_by(ShowClickRule /*rule*/, const Queue& queue, const Rows& rows,
               const uint32_t* indices, size_t count, const float* pushes) {
  switch (fits_wide_packs(rows.values) ? rows.dim : 0) {
    case 4:
      return launch(queue, count, UpdateShowClick<4>{rows, indices, pushes});
    case 8:
      return launch(queue, count, UpdateShowClick<8>{rows, indices, pushes});
    case 16:
      return launch(queue, count, UpdateShowClick<16>{rows, indices, pushes});
    default:
      return launch(queue, count, UpdateShowClick<0>{rows, indices, pushes});
  }
}

}  // namespace

void read_rows(const Queue& queue, const Rows& rows, const uint32_t* indices, size_t count,
               float* out) {
  const Widths row = widths_of(rows.optimizer, rows.dim);
  const auto read = [&](auto floats) {
    launch_over_rows(queue, indices, count, row.visible,
                     ReadRows<decltype(floats)::value>{rows.values, row.stored, row.visible, out});
  };
  with_pack(read, row.stored, row.visible, rows.values, out);
}

void pool(const Queue& queue, const Bags& bags, const float* rows, float* pooled) {
  const uint32_t* ends = find_ends(queue, Scratch(queue, bags.bags), bags);
  const auto sum = [&](auto floats) {
    constexpr int kFloats = decltype(floats)::value;
    launch(queue, bags.bags * (bags.width / kFloats), Pool<kFloats>{bags, ends, rows, pooled});
  };
  with_pack(sum, bags.width, rows, pooled);
}

void count_shows(const Queue& queue, const Bags& bags, int slots, const float* labels,
                 int64_t global_examples, float* gradients) {
  require_at_least("width", bags.width, kCounters);
  require_at_least("count of slots", slots, 1);
  launch(queue, bags.bags * bags.width,
         CountShows{bags, narrow(slots), labels, static_cast<float>(global_examples), gradients});
}

void unpool(const Queue& queue, const Bags& bags, const float* pooled_gradients, size_t rows,
            float* row_gradients) {
  const Scratch scratch(queue, std::max(bags.keys, bags.bags));
  const uint32_t* ends = find_ends(queue, scratch, bags);
  launch(queue, bags.keys, ListKeysOfBags{bags, ends, scratch.keys, scratch.sources});
  const Runs runs = sort_into_runs(queue, scratch, bags.keys, rows);
  clear(queue, row_gradients, rows * bags.width * sizeof(float));
  sum_gradients(queue, runs, pooled_gradients, bags.takes_mean ? bags.counts : nullptr, bags.width,
                row_gradients, /*stores_by_row=*/true);
}

void merge_gradients(const Queue& queue, const uint32_t* indices, size_t count, size_t rows,
                     const float* gradients, int width, uint32_t* merged_indices, float* merged) {
  require_at_least("width", width, 1);
  const Scratch scratch(queue, count);
  launch(queue, count, ListIndices{indices, scratch.keys, scratch.sources});
  const Runs runs = sort_into_runs(queue, scratch, count, rows);
  launch(queue, count, KeepFirstOfRun{runs, merged_indices});
  sum_gradients(queue, runs, gradients, nullptr, width, merged, /*stores_by_row=*/false);
}

void update_rows(const Queue& queue, const Rows& rows, const uint32_t* indices, size_t count,
                 const float* gradients) {
  with_rule(rows.optimizer, rows.dim,
            [&](auto rule) { update_by(rule, queue, rows, indices, count, gradients); });
}

void add_scores(const Queue& queue, const float* logits, const float* labels, const float* weights,
                size_t count, const Tally& tally) {
  require_at_least("count of buckets", tally.buckets, 1);
  if (count == 0) return;
  const Scratch scratch(queue, count);
  const Examples examples{logits, labels, weights, narrow(count)};
  launch(queue, count, ListBuckets{examples, tally.buckets, scratch.keys, scratch.sources});
  sum_runs(queue, sort_into_runs(queue, scratch, count, Tally::size(tally.buckets) - Tally::kSums),
           Weights{weights, tally.values + Tally::kSums});

  // The sort is done with its arrays.
  const Totals totals{reinterpret_cast<double*>(scratch.keys),
                      reinterpret_cast<double*>(scratch.sorted_keys), scratch.sums};
  launch(queue, count, StartTotals{examples, totals});
  for (size_t stride = 1; stride < count; stride *= Totals::kFanIn)
    launch(queue, (count - 1) / (stride * Totals::kFanIn) + 1, JoinTotals{totals, count, stride});
  launch(queue, 1, AddTotals{totals, examples.count, tally});
}

size_t scratch_bytes(size_t count) { return Scratch::bytes(count); }

size_t pass_bytes(const PassSizes& sizes) {
  const Widths row = widths_of(sizes.optimizer, sizes.dim);
  const auto lines = [&](size_t count) { return aligned_bytes<float>(count * row.visible); };
  const size_t cache = aligned_bytes<float>(sizes.rows * row.stored) +
                       aligned_bytes<uint64_t>(sizes.rows) + aligned_bytes<int32_t>(sizes.rows);
  // The served, wanted and pooled rows, the gradients of each, and the merged gradients.
  const size_t step = 2 * (lines(sizes.served) + lines(sizes.wanted) + lines(sizes.bags)) +
                      lines(sizes.served) + aligned_bytes<uint32_t>(sizes.served);
  return cache + aligned_bytes<char>(sizes.step_bytes) + step +
         scratch_bytes(std::max({sizes.keys, sizes.bags, sizes.served}));
}

}  // namespace tugline::gpu
