// Under ASYNC, the resident that holds some dense parameters, and applies each push as it comes.

#include <optional>

#include "runtime/ctr/dense_optimizer.h"
#include "runtime/ctr/state_letters.h"
#include "runtime/exec/kernel_settings.h"

namespace tugline {
namespace {

class DenseTable final : public Resident {
 public:
  Letter serve(const Letter& letter) override {
    const auto request = letter.as<pb::DenseRequest>();
    if (request.has_store()) return store_state(state_, request.store(), *letter.bundle);
    if (request.has_fetch()) return fetch_state(state_, request.fetch());
    if (request.has_open()) return open(request.open());
    TUGLINE_CHECK(optimizer_.has_value(), "a dense table is pushed to before it is open");
    for (size_t i = 0; i < optimizer_->gradients().size(); ++i)
      optimizer_->gradients()[i].copy_(letter.bundle->tensors.at(i));
    optimizer_->step();
    std::vector<at::Tensor> weights = optimizer_->weights();
    for (at::Tensor& each : weights) each = each.clone();
    return {.bundle = make_bundle(std::move(weights)), .recurs = true};
  }

 private:
  Letter open(const pb::DenseRequest::Open& open) {
    set_kernel_threads(1);
    const std::vector<std::string> all = dense_parameters(open.model());
    std::vector<std::string> own;
    for (size_t i = 0; i < all.size(); ++i) {
      if (std::cmp_equal(dense_table_of(i, open.dense_tables_size()), open.index()))
        own.push_back(all[i]);
    }
    optimizer_.emplace(open.model(), own, 0, state_);
    return {};
  }

  State state_;
  std::optional<DenseOptimizer> optimizer_;
};

}  // namespace

std::unique_ptr<Resident> make_dense_table() { return std::make_unique<DenseTable>(); }

}  // namespace tugline
