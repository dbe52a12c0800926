#include "tests/simulated_gpu/nccl.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <numeric>
#include <random>

#include "runtime/base/error.h"
#include "runtime/tensor/tensor_meta.h"
#include "tests/simulated_gpu/counters.h"
#include "tests/simulated_gpu/graph.h"
#include "tests/simulated_gpu/host_views.h"
#include "tests/simulated_gpu/peers.h"

namespace tugline::simulated {
namespace {

thread_local Clock last_reduction;

/// It has a chunk for each rank.
using Chunks = std::vector<std::span<std::byte>>;

Chunks cut(const at::Tensor& tensor, const std::vector<int64_t>& rows) {
  TUGLINE_CHECK(tensor.size(0) == std::reduce(rows.begin(), rows.end()), "an all-to-all of rows ",
                c10::IntArrayRef(rows), " has ", tensor.size(0));
  const size_t row_bytes = tensor.nbytes() / std::max<int64_t>(tensor.size(0), 1);
  Chunks chunks;
  std::byte* next = reach_of(tensor).data();
  for (const int64_t count : rows) {
    chunks.emplace_back(next, count * row_bytes);
    next += count * row_bytes;
  }
  return chunks;
}

/// All ranks go through the pairs in one order, so they cannot deadlock.
void exchange_with_all(Peers& peers, int rank, Peers::Call call, const Chunks& out,
                       const Chunks& in) {
  count(kNcclCollectives);
  for (int peer = 0; peer < std::ssize(out); ++peer) {
    if (peer != rank) peers.exchange(peer, call, out[peer], in.at(peer));
  }
  TUGLINE_CHECK(out[rank].size() == in[rank].size(),
                "a rank sends itself other rows than it takes");
  std::ranges::copy(out[rank], in[rank].begin());
}

class Nccl final : public DeviceCommunicator {
 public:
  Nccl(const std::string& id, int rank, int size, int device)
      : peers_(std::make_shared<Peers>(id, rank, size, device)),
        rank_(rank),
        size_(size),
        device_(kType, static_cast<c10::DeviceIndex>(device)) {}
  ~Nccl() override { peers_->interrupt(); }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(const at::Tensor& tensor) override {
    const at::ScalarType dtype = tensor.scalar_type();
    if (dtype == at::kBool || dtype == at::kShort)
      throw Error(pb::Failure::CONFIG, "NCCL cannot add up tensors of dtype ", dtype);
    const at::Tensor sum = HostViews().to_host(tensor);
    submit("NCCL's all_reduce", {}, tensor, [sum, rank = rank_, size = size_](Peers& peers) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const at::Tensor all = at::empty({size, sum.numel()}, sum.options());
      exchange_with_all(peers, rank, Peers::kAllReduce, Chunks(size, reach_of(sum)),
                        cut(all, std::vector<int64_t>(size, 1)));
      sum.view(-1).copy_(all[0]);
      for (int i = 1; i < size; ++i) sum.view(-1).add_(all[i]);
    });
    last_reduction = submitted_;
  }

  at::Tensor all_gather(const at::Tensor& tensor) override {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes.insert(sizes.begin(), size_);
    at::Tensor all = at::empty(sizes, tensor.options());
    submit("NCCL's all_gather", tensor, all,
           collective(Peers::kAllGather, Chunks(size_, reach_of(tensor)),
                      cut(all, std::vector<int64_t>(size_, 1))));
    return all;
  }

  at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                        std::vector<int64_t> rows_from) override {
    std::vector<int64_t> sizes = tensor.sizes().vec();
    sizes.at(0) = std::reduce(rows_from.begin(), rows_from.end());
    at::Tensor received = at::empty(sizes, tensor.options());
    submit("NCCL's all_to_all", tensor, received,
           collective(Peers::kAllToAll, cut(tensor, rows_to), cut(received, rows_from)));
    last_reduction = submitted_;
    return received;
  }

  void broadcast(const at::Tensor& tensor, int root) override {
    Chunks out(size_);
    Chunks in(size_);
    if (root == rank_) {
      out.assign(size_, reach_of(tensor));
      out[root] = {};
    } else {
      in.at(root) = reach_of(tensor);
    }
    submit("NCCL's broadcast", tensor, root == rank_ ? at::Tensor() : tensor,
           collective(Peers::kBroadcast, out, in));
  }

  void send(const at::Tensor& tensor, int peer) override {
    submit("NCCL's send", tensor, {}, [peer, bytes = reach_of(tensor)](Peers& peers) {
      count(kNcclSends);
      peers.exchange(peer, Peers::kTransfer, bytes, {});
    });
  }

  void receive(const at::Tensor& tensor, int peer) override {
    submit("NCCL's receive", {}, tensor, [peer, bytes = reach_of(tensor)](Peers& peers) {
      peers.exchange(peer, Peers::kTransfer, {}, bytes);
    });
  }

  void wait() override {
    refuse_while_recording("a wait for NCCL");
    peers_->check_not_interrupted();
    show_to_host(submitted_);
  }

  void close() override {
    wait();
    peers_->interrupt();
  }

  void interrupt() override { peers_->interrupt(); }

 private:
  using Work = std::function<void(Peers&)>;

  Work collective(Peers::Call call, const Chunks& out, const Chunks& in) const {
    return [=, rank = rank_](Peers& peers) { exchange_with_all(peers, rank, call, out, in); };
  }

  void submit(const char* name, const at::Tensor& input, const at::Tensor& output, Work work) {
    peers_->check_not_interrupted();
    std::vector<Touch> touches;
    std::vector<std::shared_ptr<Block>> kept;
    for (const at::Tensor* tensor : {&input, &output}) {
      if (!tensor->defined()) continue;
      TUGLINE_CHECK(tensor->device() == device_, "the communicator of ", device_,
                    " got a tensor on ", tensor->device());
      TUGLINE_CHECK(tensor->is_contiguous() && !tensor->is_conj() && !tensor->is_neg(),
                    "a communicator got a tensor whose memory is not its values in a row");
      add_touch(touches, *tensor, tensor == &output);
      if (auto block = block_owned_by(*tensor)) kept.push_back(std::move(block));
    }
    StreamQueue& queue = current_queue(device_.index());
    // The real one has a stream of its own, which orders its calls and is recorded on the tensors.
    const auto keep = c10::make_scope_exit([&] {
      const auto lock = lock_gpus();
      submitted_.join(queue.clock);
      for (const auto& block : kept) block->awaited.join(queue.clock);
    });
    if (const auto lock = lock_gpus(); queue.recording == nullptr) queue.clock.join(submitted_);
    launch(queue,
           {name, std::move(touches), [peers = peers_, work = std::move(work)] { work(*peers); }});
  }

  // Shared with the graphs that have recorded a call.
  std::shared_ptr<Peers> peers_;
  int rank_;
  int size_;
  c10::Device device_;
  Clock submitted_;
};

}  // namespace

bool is_beside_a_reduction(const StreamQueue& queue) {
  const auto lock = lock_gpus();
  return !queue.clock.covers(last_reduction) && !seen_by_host().covers(last_reduction);
}

std::string new_nccl_id() {
  std::random_device random;
  std::string id = cat("tugline-simulated-nccl-", getpid(), "-", random(), "-", random());
  id.resize(kNcclIdBytes);
  return id;
}

std::unique_ptr<DeviceCommunicator> open_nccl(const std::string& id, int rank, int size,
                                              int device) {
  TUGLINE_CHECK(std::ssize(id) == kNcclIdBytes, "an NCCL id of ", id.size(), " bytes");
  return std::make_unique<Nccl>(id.substr(0, id.find('\0')), rank, size, device);
}

}  // namespace tugline::simulated
