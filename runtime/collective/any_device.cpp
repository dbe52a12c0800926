#include "runtime/collective/any_device.h"

namespace tugline {
namespace {

class AnyDevice final : public Communicator {
 public:
  AnyDevice(std::unique_ptr<Communicator> group, c10::Device home)
      : group_(std::move(group)), home_(home) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }

  void all_reduce(const at::Tensor& tensor) override {
    in_place(tensor, [&](const at::Tensor& on_home) { group_->all_reduce(on_home); });
  }

  at::Tensor all_gather(const at::Tensor& tensor) override {
    return group_->all_gather(tensor.to(home_)).to(tensor.device());
  }

  at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                        std::vector<int64_t> rows_from) override {
    return group_->all_to_all(tensor.to(home_), std::move(rows_to), std::move(rows_from))
        .to(tensor.device());
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    in_place(tensor, [&](const at::Tensor& on_home) { group_->broadcast(on_home, root); });
  }

  void send(const at::Tensor& tensor, int peer) override { group_->send(tensor.to(home_), peer); }

  void receive(const at::Tensor& tensor, int peer) override {
    in_place(tensor, [&](const at::Tensor& on_home) { group_->receive(on_home, peer); });
  }

  void wait() override { group_->wait(); }
  void interrupt() override { group_->interrupt(); }

 private:
  template <class Call>
  void in_place(const at::Tensor& tensor, const Call& call) const {
    const at::Tensor on_home = tensor.to(home_);
    call(on_home);
    if (tensor.device() != home_) tensor.copy_(on_home);
  }

  std::unique_ptr<Communicator> group_;
  c10::Device home_;
};

}  // namespace

std::unique_ptr<Communicator> for_any_device(std::unique_ptr<Communicator> group,
                                             c10::Device home) {
  return std::make_unique<AnyDevice>(std::move(group), home);
}

}  // namespace tugline
