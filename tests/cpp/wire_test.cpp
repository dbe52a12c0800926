#include "runtime/transport/wire.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/equal.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include <cstring>
#include <limits>
#include <random>

#include "runtime/base/error.h"
#include "runtime/tensor/bundle.h"
#include "runtime/tensor/selected_rows.h"
#include "runtime/tensor/tensor_meta.h"
#include "tests/fuzz/target.h"

namespace tugline {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class Wire : public testing::Test {
 protected:
  void push(const TensorBundle* bundle, pb::Signal signal = pb::DATA_IS_READY) {
    pb::Envelope envelope;
    envelope.mutable_task()->set_signal(signal);
    writer_.push(Outgoing(envelope, bundle, false));
  }

  /// Moves at most `limit` bytes, as one write and one read would.
  void move_bytes(size_t limit = std::numeric_limits<size_t>::max()) {
    const iovec from = writer_.next().front();
    const std::span<std::byte> to = reader_.space();
    const size_t count = std::min({from.iov_len, to.size(), limit});
    std::memcpy(to.data(), from.iov_base, count);
    writer_.advance(count);
    reader_.commit(count, arrivals_);
  }

  BundlePtr pass(const TensorBundle& bundle) {
    push(&bundle);
    while (!writer_.is_idle()) move_bytes(1 + random_() % 5000);
    return arrivals_.back().bundle;
  }

  void feed(const std::string& bytes) {
    WireReader reader;
    std::memcpy(reader.space().data(), bytes.data(), bytes.size());
    reader.commit(bytes.size(), arrivals_);
  }

  WireWriter writer_;
  WireReader reader_;
  std::deque<Arrival> arrivals_;
  std::minstd_rand random_{5};  // NOLINT(cert-msc51-cpp): tests repeat.
};

std::string_view memory_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

pb::TensorMeta with_lod(const std::vector<std::vector<int64_t>>& levels) {
  pb::TensorMeta label;
  label.set_name("words");
  for (const auto& level : levels)
    label.add_lod()->mutable_offsets()->Add(level.begin(), level.end());
  return label;
}

TEST_F(Wire, EveryDtypeKeepsEveryBit) {
  int passed = 0;
  for (int index = 0; index < static_cast<int>(c10::ScalarType::Undefined); ++index) {
    const auto dtype = static_cast<c10::ScalarType>(index);
    if (c10::isQIntType(dtype)) continue;
    const at::Tensor sent = at::empty({3, 700}, dtype);
    auto* bytes = static_cast<unsigned char*>(sent.mutable_data_ptr());
    std::generate_n(bytes, sent.nbytes(), [&] { return random_() >> 8; });
    const at::Tensor received = pass({{sent}})->tensors.at(0);
    EXPECT_EQ(received.scalar_type(), dtype);
    EXPECT_EQ(memory_of(received), memory_of(sent));
    ++passed;
  }
  EXPECT_GT(passed, 30);
}

TEST_F(Wire, NanInfinitiesAndNegativeZeroKeepTheirBits) {
  using Limits = std::numeric_limits<float>;
  const at::Tensor sent =
      at::tensor({Limits::signaling_NaN(), -Limits::quiet_NaN(), Limits::infinity(),
                  -Limits::infinity(), -0.0F, Limits::denorm_min()});
  EXPECT_EQ(memory_of(pass({{sent}})->tensors.at(0)), memory_of(sent));
}

TEST_F(Wire, ManyViewsKeepTheirStrides) {
  TensorBundle sent{{at::Tensor(), at::ones({0, 3}), at::ones({})}};
  for (int i = 0; i < 400; ++i) {
    const at::Tensor grid = at::arange(i, i + 600).view({20, 30});
    sent.tensors.push_back(i % 2 == 0 ? grid.t().slice(0, 1, 30, 3) : grid[i % 20].expand({4, 30}));
  }
  const BundlePtr received = pass(sent);
  EXPECT_FALSE(received->tensors.at(0).defined());
  for (size_t i = 1; i < sent.tensors.size(); ++i) {
    EXPECT_EQ(received->tensors.at(i).strides(), sent.tensors[i].strides());
    EXPECT_TRUE(at::equal(received->tensors.at(i), sent.tensors[i]));
  }
}

TEST_F(Wire, CarriesLodSelectedRowsAndAnNcclIdWithTheirNames) {
  const at::Tensor ids = at::tensor({7, 2, 7}, at::kLong).view({1, 3});
  const at::Tensor rows = selected_rows(ids, at::arange(6.0).view({3, 2}), 9, false);
  TensorBundle sent{{at::ones({5, 2}), rows, at::arange(kNcclIdBytes).to(at::kByte)}};
  sent.metas = {with_lod({{0, 2, 3}, {0, 2, 2, 5}}), {}, {}};
  sent.metas[1].set_output_name("gradient");
  sent.metas[1].set_table_name("items");
  sent.metas[2].set_is_nccl_id(true);
  const BundlePtr received = pass(sent);
  for (size_t i = 0; i < sent.tensors.size(); ++i) {
    EXPECT_EQ(received->metas.at(i).DebugString(), sent.metas[i].DebugString());
    EXPECT_TRUE(at::equal(received->tensors.at(i).to_dense(), sent.tensors[i].to_dense()));
  }
  EXPECT_TRUE(at::equal(received->tensors[1]._indices(), ids));
}

TEST_F(Wire, RefusesALodThatDoesNotFit) {
  const std::vector<std::vector<std::vector<int64_t>>> wrong{
      {{0, 4}}, {{1, 5}}, {{0, 6, 5}}, {{5}}, {{0, 3}, {0, 2, 5}}};
  for (const auto& levels : wrong) {
    EXPECT_THAT([&] { check_meta(with_lod(levels), at::ones({5})); },
                ThrowsMessage<Error>(HasSubstr("the LoD of 'words'")));
  }
}

TEST_F(Wire, RefusesAnNcclIdWhoseBytesAreNotInARow) {
  pb::TensorMeta label;
  label.set_is_nccl_id(true);
  for (const at::Tensor& id : {at::ones({1}, at::kByte).expand({kNcclIdBytes}),
                               at::ones({kNcclIdBytes}, at::kByte)._neg_view()}) {
    EXPECT_THAT([&] { check_meta(label, id); }, ThrowsMessage<Error>(HasSubstr("in a row")));
  }
}

TEST_F(Wire, PayloadsLeaveFromTheTensorAndLandInTheResult) {
  const TensorBundle sent{{at::ones({1 << 20})}};
  push(&sent);
  EXPECT_EQ(writer_.next().back().iov_base, sent.tensors[0].const_data_ptr());
  std::span<std::byte> last_space;
  while (!writer_.is_idle()) {
    last_space = reader_.space();
    move_bytes();
  }
  const std::string_view received = memory_of(arrivals_.at(0).bundle->tensors.at(0));
  EXPECT_EQ(static_cast<const void*>(last_space.data() + last_space.size()),
            received.data() + received.size());
}

TEST_F(Wire, WhatMayChangeIsSentAsItWas) {
  const TensorBundle sent{.tensors = {at::ones({1 << 18})}, .may_change = true};
  push(&sent);
  sent.tensors[0].zero_();
  while (!writer_.is_idle()) move_bytes();
  EXPECT_TRUE(at::equal(arrivals_.at(0).bundle->tensors.at(0), at::ones({1 << 18})));
}

TEST_F(Wire, ACreditWaitsForOneChunkAndAMessageForTheWholeTensor) {
  const TensorBundle big{{at::ones({1 << 22})}};
  push(&big);
  move_bytes();
  push(nullptr, pb::DATA_IS_READY);
  push(nullptr, pb::DATA_IS_USELESS);
  constexpr size_t kStep = 4096;
  size_t moved = 0;
  for (; arrivals_.empty(); moved += kStep) move_bytes(kStep);
  EXPECT_LT(moved, kMaxChunkBytes + 4 * kStep);
  while (!writer_.is_idle()) move_bytes();
  EXPECT_EQ(arrivals_.at(0).envelope.task().signal(), pb::DATA_IS_USELESS);
  EXPECT_NE(arrivals_.at(1).bundle, nullptr);
  EXPECT_EQ(arrivals_.at(2).envelope.task().signal(), pb::DATA_IS_READY);
}

TEST_F(Wire, ReadsTheBytesThatTheDocsDescribe) {
  using namespace std::string_literals;
  // An envelope from rank 3, whose attachment has 2 bytes in one span and one uint8 view of them.
  const std::string header = "\x0a\x02\x10\x02\x12\x0d\x0a\x05uint8\x12\x01\x02\x1a\x01\x01"s;
  feed("\x01\x01\0\0\x1b\0\0\0\x22\x17\x10\x02\x1a\x13"s + header +
       "\x28\x03\x01\x02\0\0\x02\0\0\0\x07\x09"s);
  EXPECT_EQ(arrivals_.at(0).envelope.sender(), 3);
  EXPECT_EQ(memory_of(arrivals_.at(0).bundle->tensors.at(0)), "\x07\x09");
}

TEST_F(Wire, RefusesBadFramesBeforeTheirContents) {
  using namespace std::string_literals;
  const std::vector<std::pair<std::string, std::string>> frames{
      {"\x02\x01\0\0\0\0\0\0"s, "version 2"},
      {"\x01\x01\0\0\xff\xff\xff\xff"s, "oversized header"},
      {"\x01\x02\0\0\x01\0\0\0"s, "a chunk of 1 bytes, where 0"},
      {"\x01\x07\0\0\0\0\0\0"s, "unknown kind"},
      {"\x01\x01\0\x01\0\0\0\0"s, "reserved bytes"},
      {"\x01\x01\0\0\x0a\0\0\0\x22\x08\x10\xff\xff\xff\xff\xff\xff\x01"s, "oversized payload"}};
  for (const auto& frame : frames) {
    EXPECT_THAT([&] { feed(frame.first); }, ThrowsMessage<Error>(HasSubstr(frame.second)));
  }
}

TEST(Fuzzing, StartsFromSeedsThatTheDecodersAccept) {
  ASSERT_FALSE(fuzz::targets().empty());
  for (const fuzz::Target& target : fuzz::targets()) {
    EXPECT_THAT(target.seeds(), testing::Each(testing::Truly(target.run))) << target.name;
  }
}

}  // namespace
}  // namespace tugline
