#include "runtime/transport/tcp_link.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/from_blob.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <future>

#include "runtime/tensor/bundle.h"
#include "runtime/transport/handshake.h"
#include "runtime/transport/wire.h"

namespace tugline {
namespace {

/// The parameter turns TLS on.
class TcpPair : public testing::TestWithParam<bool> {
 protected:
  TcpPair() {
    boost::asio::io_context io;
    const Listener listener(io, TcpEndpoint(boost::asio::ip::address_v4::loopback(), 0), {"s"}, 0,
                            [this](Connection made) { receiver_ = link_over(std::move(made)); });
    auto dialing = std::async(std::launch::async, [&] {
      return dial(listener.endpoint(), {"s", GetParam()});
    });
    while (!receiver_) io.run_one();
    Connection dialled = dialing.get();
    EXPECT_EQ(dialled.tunnel != nullptr, GetParam());
    sender_ = link_over(std::move(dialled));
  }

  std::unique_ptr<Link> link_over(Connection connection) {
    return std::make_unique<TcpLink>(std::move(connection), network_, doorbell_);
  }

  void send(const TensorBundle* bundle, pb::Signal signal = pb::DATA_IS_READY) {
    pb::Envelope envelope;
    envelope.mutable_task()->set_signal(signal);
    sender_->send(envelope, bundle, false);
  }

  Arrival await() {
    Arrival arrival;
    while (!receiver_->receive(arrival.envelope, arrival.bundle)) {
      doorbell_.sleep_unless([&] { return receiver_->needs_service(); });
    }
    return arrival;
  }

  Doorbell doorbell_;
  std::shared_ptr<NetworkThread> network_ = std::make_shared<NetworkThread>();
  std::unique_ptr<Link> sender_;
  std::unique_ptr<Link> receiver_;
};

TEST_P(TcpPair, TensorsOfAnySizeReachASleepingReceiverInOrder) {
  constexpr int kCount = 300;
  auto tensor = [](int64_t i) { return at::arange(i, i + (i % 50 == 0 ? 1'000'000 : i * 7)); };
  for (int i = 0; i < kCount; ++i) send(make_bundle({tensor(i)}).get());
  for (int i = 0; i < kCount; ++i) ASSERT_TRUE(at::equal(await().bundle->tensors.at(0), tensor(i)));
}

TEST_P(TcpPair, APeerThatLeavesIsLostOnceAndAfterItsLastMessage) {
  send(nullptr);
  EXPECT_EQ(await().envelope.task().signal(), pb::DATA_IS_READY);
  sender_.reset();
  EXPECT_THAT([&] { await(); }, testing::ThrowsMessage<Link::Lost>(testing::HasSubstr("is gone")));
  EXPECT_FALSE(receiver_->needs_service());
}

INSTANTIATE_TEST_SUITE_P(PlainAndTls, TcpPair, testing::Bool());

class PlainTcpPair : public TcpPair {};

TEST_P(PlainTcpPair, ATensorOverFourGibPassesAndACreditOvertakesIt) {
  constexpr int64_t kBytes = (int64_t{4} << 30) + 12345;
  if (sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) < 2 * kBytes)
    GTEST_SKIP() << "too little memory";
  // Pages that are only read cost the sender nothing.
  void* zeros = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(zeros, MAP_FAILED);
  const TensorBundle sent{{at::from_blob(
      zeros, {kBytes}, [](void* memory) { munmap(memory, kBytes); }, at::kByte)}};
  const std::vector<int64_t> marked{0, (int64_t{1} << 31) + 1, (int64_t{1} << 32) + 1, kBytes - 1};
  for (size_t i = 0; i < marked.size(); ++i) static_cast<uint8_t*>(zeros)[marked[i]] = i + 1;
  send(&sent);
  send(nullptr, pb::DATA_IS_USELESS);
  EXPECT_EQ(await().envelope.task().signal(), pb::DATA_IS_USELESS);
  const at::Tensor received = await().bundle->tensors.at(0);
  ASSERT_EQ(received.numel(), kBytes);
  for (size_t i = 0; i < marked.size(); ++i)
    EXPECT_EQ(received.const_data_ptr<uint8_t>()[marked[i]], i + 1);
}

INSTANTIATE_TEST_SUITE_P(Plain, PlainTcpPair, testing::Values(false));

}  // namespace
}  // namespace tugline
