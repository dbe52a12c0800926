#include "runtime/rank/snapshot.h"

#include <cstring>

#include "runtime/tensor/bundle.h"
#include "runtime/tensor/copies.h"
#include "runtime/tensor/frame.h"

namespace tugline {
namespace {

/// Into the last copy if that fits: new pages would cost several times what the copying does.
at::Tensor copy_again(const at::Tensor& live, at::Tensor last) {
  if (!live.defined()) return live;
  const bool fits = last.defined() && !live.is_sparse() && !last.is_sparse() &&
                    live.is_non_overlapping_and_dense() && live.dtype() == last.dtype() &&
                    live.sizes() == last.sizes() && live.strides() == last.strides();
  if (!fits || live.numel() == 0) return copy_with_layout(live);
  std::memcpy(last.mutable_data_ptr(), live.const_data_ptr(), live.nbytes());
  return last;
}

class SnapshotKeeper final : public Resident {
 public:
  explicit SnapshotKeeper(StateReader read) : read_(std::move(read)) {}

  Letter serve(const Letter& letter) override {
    const auto command = letter.as<pb::Command>();
    if (command.has_store()) take(command.store());
    std::vector<at::Tensor> tensors;
    for (const std::string& name : command.fetch().names()) tensors.push_back(copies_.at(name));
    return {.bundle = make_bundle(std::move(tensors))};
  }

 private:
  void take(const pb::StateNames& names) {
    State last = std::exchange(copies_, {});
    const BundlePtr live = read_(names);
    for (int i = 0; i < names.names_size(); ++i)
      copies_[names.names(i)] = copy_again(live->tensors[i], std::move(last[names.names(i)]));
  }

  StateReader read_;
  State copies_;
};

}  // namespace

std::unique_ptr<Resident> make_snapshot_keeper(StateReader read) {
  return std::make_unique<SnapshotKeeper>(std::move(read));
}

}  // namespace tugline
