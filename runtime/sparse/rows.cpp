#include "runtime/sparse/rows.h"

#include <cstring>
#include <type_traits>

#include "runtime/sparse/common_widths.h"
#include "runtime/sparse/prefetch.h"

namespace tugline {
namespace {

// This prefetch distance hides a cache miss, at a few nanoseconds a row.
constexpr size_t kRowsAhead = 16;

template <class Work>
auto with_rule(const pb::TableOptions& options, const Work& work) {
  switch (options.optimizer()) {
    case pb::TableOptions::SGD:
      return work(SgdRule());
    case pb::TableOptions::ADAGRAD:
      return work(AdagradRule());
    case pb::TableOptions::ADAM:
      return work(AdamRule());
    default:
      return work(ShowClickRule());
  }
}

/// Calls `work(rule, dim)`, with `dim` as a constant if it is a common one.
template <class Work>
void with_rule_and_dim(const pb::TableOptions& options, const Work& work) {
  with_rule(options,
            [&](auto rule) { with_width(options.dim(), [&](auto dim) { work(rule, dim); }); });
}

}  // namespace

RowShape row_shape(const pb::TableOptions& options) {
  return with_rule(options, [&](auto rule) {
    return RowShape{rule.stored(options.dim()), rule.visible(options.dim())};
  });
}

RowSettings row_settings(const pb::TableOptions& options) {
  return {static_cast<float>(options.lr()), static_cast<float>(options.initial_range()),
          options.seed()};
}

RowInitializer row_initializer(const pb::TableOptions& options) {
  RowInitializer initializer = nullptr;
  with_rule_and_dim(options, [&]<class Rule, class Dim>(Rule, Dim) {
    if constexpr (std::is_same_v<Dim, int>) {
      initializer = &Rule::create;
    } else {
      initializer = [](const RowSettings& settings, int, uint64_t key, float* row) {
        Rule::create(settings, Dim::value, key, row);
      };
    }
  });
  return initializer;
}

void read_rows(const pb::TableOptions& options, const float* rows,
               std::span<const uint32_t> indices, float* out) {
  with_rule_and_dim(options, [=](auto rule, auto dim) {
    const size_t stored = rule.stored(dim);
    const size_t visible = rule.visible(dim);
    for (size_t i = 0; i < indices.size(); ++i) {
      if (i + kRowsAhead < indices.size()) {
        prefetch(rows + indices[i + kRowsAhead] * stored, visible * sizeof(float));
      }
      std::memcpy(out + i * visible, rows + indices[i] * stored, visible * sizeof(float));
    }
  });
}

void update_rows(const pb::TableOptions& options, float* rows, const uint64_t* keys,
                 const int32_t* slots, std::span<const uint32_t> indices, const float* gradients) {
  with_rule_and_dim(options, [=, &options](auto rule, auto dim) {
    const RowSettings settings = row_settings(options);
    const size_t stored = rule.stored(dim);
    const size_t visible = rule.visible(dim);
    for (size_t i = 0; i < indices.size(); ++i) {
      if (i + kRowsAhead < indices.size()) {
        prefetch(rows + indices[i + kRowsAhead] * stored, stored * sizeof(float));
      }
      const uint32_t index = indices[i];
      rule.update(settings, dim, rows + index * stored, gradients + i * visible, keys + index,
                  slots != nullptr ? slots + index : nullptr);
    }
  });
}

}  // namespace tugline
