#include "runtime/transport/memory_link.h"

#include <ATen/ops/full.h>
#include <gtest/gtest.h>
#include <sys/stat.h>

#include <random>
#include <thread>

#include "runtime/tensor/bundle.h"

namespace tugline {
namespace {

FileDescriptor copy_of(const FileDescriptor& file) { return FileDescriptor(dup(file.get())); }

class LinkPair : public testing::Test {
 protected:
  /// Sends a tensor of 1 MiB that holds `value`.
  at::Tensor pass(float value, bool one_off = false) {
    pb::Envelope envelope;
    const TensorBundle sent{{at::full({1 << 18}, value)}};
    sender_.send(envelope, &sent, one_off);
    BundlePtr received;
    EXPECT_TRUE(receiver_.receive(envelope, received));
    return received->tensors.at(0);
  }

  int64_t resident_bytes() const {
    struct stat status {};
    fstat(forth_.get(), &status);
    return status.st_blocks * 512;
  }

  FileDescriptor forth_ = MemoryLink::make_outbox();
  FileDescriptor back_ = MemoryLink::make_outbox();
  Doorbell senders_bell_;
  Doorbell receivers_bell_;
  MemoryLink sender_{copy_of(forth_), copy_of(back_), copy_of(receivers_bell_.file())};
  MemoryLink receiver_{copy_of(back_), copy_of(forth_), copy_of(senders_bell_.file())};
};

TEST_F(LinkPair, ABlockIsReusedOnlyOnceItsLastViewIsGone) {
  const at::Tensor view = pass(1)[7];
  const void* second_block = pass(2).const_data_ptr();
  for (int i = 0; i < 20; ++i) EXPECT_EQ(pass(3).const_data_ptr(), second_block);
  EXPECT_EQ(view.item<float>(), 1);
  EXPECT_LT(resident_bytes(), 3 << 20);
}

TEST_F(LinkPair, AOneOffTransferGivesItsMemoryBack) {
  at::Tensor weights = pass(1, true);
  EXPECT_GT(resident_bytes(), 1 << 20);
  weights.reset();
  EXPECT_LT(resident_bytes(), 1 << 18);
}

TEST_F(LinkPair, EnvelopesOfAnySizeReachASleepingReceiverInOrder) {
  constexpr int kCount = 3000;
  auto text = [](int i) {
    const size_t size = i % 100 == 0 ? 3 * MemoryLink::kQueueCapacity : std::minstd_rand(i)() % 300;
    return std::string(size, static_cast<char>('a' + i % 26));
  };
  const std::jthread sending([&] {
    pb::Envelope envelope;
    BundlePtr none;
    for (int i = 0; i < kCount; ++i) {
      envelope.mutable_command_result()->mutable_failure()->set_message(text(i));
      sender_.send(envelope, nullptr, false);
      while (sender_.must_be_polled()) sender_.receive(envelope, none);
    }
  });
  pb::Envelope envelope;
  BundlePtr bundle;
  for (int i = 0; i < kCount; ++i) {
    while (!receiver_.receive(envelope, bundle)) {
      receivers_bell_.sleep_unless([&] { return receiver_.needs_service(); });
    }
    EXPECT_EQ(envelope.command_result().failure().message(), text(i));
  }
}

}  // namespace
}  // namespace tugline
