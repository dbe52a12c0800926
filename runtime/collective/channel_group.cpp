#include "runtime/collective/channel_group.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/collective/exchange.h"
#include "runtime/collective/sum.h"

namespace tugline {
namespace {

using Memory = std::span<std::byte>;

// A rank that receives at most this much in total sums the whole tensor itself, saving a hop.
constexpr size_t kOneShotMaxBytes = size_t{64} << 10;
// The peers' data is received and summed in windows of this total size, so that it stays in cache.
constexpr size_t kBytesOfAllWindows = size_t{256} << 10;
constexpr size_t kMinWindowBytes = size_t{16} << 10;

Memory memory_of(const at::Tensor& tensor) {
  TUGLINE_CHECK(tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(),
                "a communicator got a tensor that is not a plain contiguous CPU tensor");
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

CallHeader header_of(CallHeader::Call call, const at::Tensor& tensor, size_t bytes) {
  return {call, static_cast<int32_t>(tensor.scalar_type()), bytes};
}

CallHeader header_of(CallHeader::Call call, const std::vector<at::Tensor>& tensors) {
  size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes += tensor.nbytes();
  return tensors.empty() ? CallHeader{call} : header_of(call, tensors[0], bytes);
}

class ChannelGroup final : public Communicator {
 public:
  ChannelGroup(int rank, Channels channels, bool spins)
      : rank_(rank),
        size_(static_cast<int>(channels.size())),
        exchange_(std::move(channels), spins),
        window_bytes_(
            std::max(std::bit_floor(kBytesOfAllWindows / std::max(size_ - 1, 1)), kMinWindowBytes)),
        windows_(window_bytes_ * size_) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank) others_.push_back(peer);
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(const at::Tensor& tensor) override {
    if (others_.empty()) return;
    abort_on_error([&] {
      tensor.nbytes() * others_.size() <= kOneShotMaxBytes ? one_shot_all_reduce(tensor)
                                                           : two_shot_all_reduce(tensor);
    });
  }

  at::Tensor all_gather(const at::Tensor& tensor) override {
    return abort_on_error([&] {
      std::vector<int64_t> sizes = tensor.sizes().vec();
      sizes.insert(sizes.begin(), size_);
      at::Tensor all = at::empty(sizes, tensor.options());
      const Memory own = memory_of(tensor);
      auto position = [&](int rank) {
        return memory_of(all).subspan(rank * own.size(), own.size());
      };
      const CallHeader header = header_of(CallHeader::kAllGather, tensor, own.size());
      for (const int peer : others_) {
        exchange_.send(peer, header, own);
        exchange_.receive(peer, header, position(peer));
      }
      std::ranges::copy(own, position(rank_).begin());
      exchange_.finish();
      return all;
    });
  }

  at::Tensor all_to_all(const at::Tensor& tensor, std::vector<int64_t> rows_to,
                        std::vector<int64_t> rows_from) override {
    return abort_on_error([&] {
      std::vector<int64_t> sizes = tensor.sizes().vec();
      TUGLINE_CHECK(sizes.at(0) == std::reduce(rows_to.begin(), rows_to.end()) &&
                        rows_to.at(rank_) == rows_from.at(rank_),
                    "the splits of an all-to-all do not match its ", sizes[0], " rows");
      sizes[0] = 1;
      const int64_t row_bytes = c10::multiply_integers(sizes) * tensor.element_size();
      sizes[0] = std::reduce(rows_from.begin(), rows_from.end());
      at::Tensor received = at::empty(sizes, tensor.options());
      auto take = [&](Memory& rest, int64_t rows) {
        return std::exchange(rest, rest.subspan(rows * row_bytes)).first(rows * row_bytes);
      };
      Memory unsent = memory_of(tensor);
      Memory unfilled = memory_of(received);
      for (int peer = 0; peer < size_; ++peer) {
        const Memory to = take(unsent, rows_to.at(peer));
        const Memory from = take(unfilled, rows_from.at(peer));
        if (peer == rank_) {
          std::ranges::copy(to, from.begin());
          continue;
        }
        exchange_.send(peer, header_of(CallHeader::kAllToAll, tensor, to.size()), to);
        exchange_.receive(peer, header_of(CallHeader::kAllToAll, tensor, from.size()), from);
      }
      exchange_.finish();
      return received;
    });
  }

  /// Uses a binomial tree, so that the root sends at most log2(size) copies.
  void broadcast(const at::Tensor& tensor, int root) override {
    abort_on_error([&] {
      const CallHeader header = header_of(CallHeader::kBroadcast, tensor, tensor.nbytes());
      const int position = (rank_ - root + size_) % size_;
      const auto reach = static_cast<int>(std::bit_floor(static_cast<unsigned>(position)));
      if (position > 0) {
        exchange_.receive((root + position - reach) % size_, header, memory_of(tensor));
        exchange_.finish();
      }
      for (int step = std::max(2 * reach, 1); position + step < size_; step *= 2)
        exchange_.send((rank_ + step) % size_, header, memory_of(tensor));
      exchange_.finish();
    });
  }

  void reduce_scatter(const Shards& terms, at::TensorList sums) override {
    abort_on_error([&] {
      for (const int peer : others_) {
        exchange_.send(peer, header_of(CallHeader::kReduceScatter, terms[peer]), {});
        for (const at::Tensor& term : terms[peer]) exchange_.send_more(peer, memory_of(term));
        exchange_.receive(peer, header_of(CallHeader::kReduceScatter, terms[rank_]), {});
      }
      for (size_t i = 0; i < sums.size(); ++i) receive_terms(terms[rank_][i], sums[i]);
      exchange_.finish();
    });
  }

  void all_gather_in_place(const Shards& shards) override {
    abort_on_error([&] {
      for (const int peer : others_) {
        exchange_.send(peer, header_of(CallHeader::kAllGather, shards[rank_]), {});
        for (const at::Tensor& own : shards[rank_]) exchange_.send_more(peer, memory_of(own));
        exchange_.receive(peer, header_of(CallHeader::kAllGather, shards[peer]), {});
        for (const at::Tensor& space : shards[peer]) exchange_.receive_more(peer, memory_of(space));
      }
      exchange_.finish();
    });
  }

  void send(const at::Tensor& tensor, int peer) override {
    abort_on_error([&] {
      const Memory bytes = memory_of(tensor);
      exchange_.send(peer, header_of(CallHeader::kSend, tensor, bytes.size()), bytes);
      exchange_.finish();
    });
  }

  void receive(const at::Tensor& tensor, int peer) override {
    abort_on_error([&] {
      const Memory space = memory_of(tensor);
      exchange_.receive(peer, header_of(CallHeader::kSend, tensor, space.size()), space);
      exchange_.finish();
    });
  }

  void interrupt() override { exchange_.interrupt(); }

 private:
  template <class Call>
  std::invoke_result_t<Call> abort_on_error(const Call& call) {
    try {
      return call();
    } catch (...) {
      interrupt();
      throw;
    }
  }

  Memory window(int peer, size_t bytes) { return {&windows_[peer * window_bytes_], bytes}; }

  /// Adds what is in the peers' windows to `own`.
  void add_windows(c10::ScalarType dtype, Memory own) {
    std::vector<const std::byte*> terms(size_, own.data());
    for (const int peer : others_) terms[peer] = window(peer, own.size()).data();
    sum_arrays(dtype, terms, own);
  }

  /// Adds `own` and the peers' terms for it to `sum`, window by window.
  void receive_terms(const at::Tensor& own, const at::Tensor& sum) {
    const c10::ScalarType dtype = sum.scalar_type();
    std::vector<const std::byte*> terms(size_ + 1);
    for (size_t done = 0; done < sum.nbytes(); done += window_bytes_) {
      const Memory part =
          memory_of(sum).subspan(done, std::min(window_bytes_, sum.nbytes() - done));
      for (const int peer : others_) exchange_.receive_more(peer, window(peer, part.size()));
      exchange_.finish_receiving();
      terms[0] = part.data();
      for (const int peer : others_) terms[1 + peer] = window(peer, part.size()).data();
      terms[1 + rank_] = memory_of(own).data() + done;
      if (!c10::isReducedFloatingType(c10::toRealValueType(dtype))) {
        sum_arrays(dtype, terms, part);
        continue;
      }
      for (int rank = 0; rank < size_; ++rank)
        sum_arrays(dtype, std::array{terms[0], terms[1 + rank]}, part);
    }
  }

  void one_shot_all_reduce(const at::Tensor& tensor) {
    const Memory own = memory_of(tensor);
    const CallHeader header = header_of(CallHeader::kAllReduce, tensor, own.size());
    for (const int peer : others_) {
      exchange_.send(peer, header, own);
      exchange_.receive(peer, header, window(peer, own.size()));
    }
    exchange_.finish();
    add_windows(tensor.scalar_type(), own);
  }

  /// Does a reduce-scatter and an all-gather. Each rank sends as many bytes as in a ring
  /// all-reduce, but in two hops.
  void two_shot_all_reduce(const at::Tensor& tensor) {
    auto shard = [&, all = memory_of(tensor)](int rank) {
      auto start = [&](int i) { return tensor.numel() * i / size_ * tensor.element_size(); };
      return all.subspan(start(rank), start(rank + 1) - start(rank));
    };
    const Memory own = shard(rank_);
    const CallHeader header = header_of(CallHeader::kAllReduce, tensor, tensor.nbytes());
    for (const int peer : others_) {
      exchange_.send(peer, header, shard(peer));
      exchange_.receive(peer, header, {});
    }
    for (size_t done = 0; done < own.size(); done += window_bytes_) {
      const Memory part = own.subspan(done, std::min(window_bytes_, own.size() - done));
      for (const int peer : others_) exchange_.receive_more(peer, window(peer, part.size()));
      exchange_.finish_receiving();
      add_windows(tensor.scalar_type(), part);
    }
    exchange_.finish();
    for (const int peer : others_) {
      exchange_.send(peer, header, own);
      exchange_.receive(peer, header, shard(peer));
    }
    exchange_.finish();
  }

  int rank_;
  int size_;
  std::vector<int> others_;
  Exchange exchange_;
  size_t window_bytes_;
  std::vector<std::byte> windows_;
};

}  // namespace

std::unique_ptr<Communicator> make_channel_group(CollectiveTransport& transport,
                                                 const std::vector<int>& ranks, bool spins) {
  const int own = transport.plan.rank();
  Channels channels;
  channels.reserve(ranks.size());
  for (const int rank : ranks) {
    channels.push_back(std::move(transport.channels.at(rank)));
    TUGLINE_CHECK(rank == own || channels.back(), "rank ", own, " has no channel to rank ", rank);
  }
  const auto index = static_cast<int>(std::ranges::find(ranks, own) - ranks.begin());
  return std::make_unique<ChannelGroup>(index, std::move(channels), spins);
}

}  // namespace tugline
