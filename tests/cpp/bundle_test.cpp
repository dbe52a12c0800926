#include "runtime/tensor/bundle.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>

#include <cstring>

#include "runtime/base/error.h"
#include "runtime/tensor/copies.h"

namespace tugline {
namespace {

struct Packed {
  explicit Packed(const TensorBundle& bundle) {
    const BundleWriter writer(bundle);
    header = writer.header();
    *memory = at::empty({static_cast<int64_t>(writer.payload_size())}, at::kByte);
    payload = {static_cast<std::byte*>(memory->mutable_data_ptr()), writer.payload_size()};
    writer.write_payload(payload.data());
  }

  std::vector<at::Tensor> read() const { return read_bundle(header, payload, memory)->tensors; }

  pb::BundleHeader header;
  std::shared_ptr<at::Tensor> memory = std::make_shared<at::Tensor>();
  std::span<std::byte> payload;
};

at::Tensor grid() { return at::arange(60, at::kFloat).view({6, 10}); }

uintptr_t place_in_cache_line(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kPayloadAlignment;
}

TEST(TensorBundle, KeepsValuesStridesAndAlignment) {
  const TensorBundle bundle{{grid().t(), grid().slice(0, 1).slice(1, 3, 9, 2),
                             grid()[2].expand({4, 10}), grid().gt(7), grid()[1][1],
                             grid().to(at::kComplexFloat).conj()}};
  const std::vector<at::Tensor> received = Packed(bundle).read();
  ASSERT_EQ(received.size(), bundle.tensors.size());
  for (size_t i = 0; i < received.size(); ++i) {
    const at::Tensor& sent = bundle.tensors[i];
    EXPECT_TRUE(received[i].equal(sent)) << i;
    EXPECT_EQ(received[i].strides(), sent.strides()) << i;
    EXPECT_EQ(place_in_cache_line(received[i]), place_in_cache_line(sent)) << i;
    EXPECT_TRUE(copy_with_layout(sent).equal(sent)) << i;
    EXPECT_EQ(copy_with_layout(sent).strides(), sent.strides()) << i;
  }
}

TEST(TensorBundle, CarriesEmptyAndUndefinedTensors) {
  const auto received = Packed({{grid().slice(1, 4, 4), at::Tensor(), at::empty({0})}}).read();
  EXPECT_THAT(received[0].sizes(), testing::ElementsAre(6, 0));
  EXPECT_FALSE(received[1].defined());
  EXPECT_EQ(received[2].numel(), 0);
}

TEST(TensorBundle, ViewsOfOneMemoryCrossOnceAndStayViews) {
  const at::Tensor base = grid();
  const Packed packed({{base, base[3]}});
  EXPECT_EQ(packed.payload.size(), base.nbytes());
  const auto received = packed.read();
  received[1].fill_(-1);
  EXPECT_EQ(received[0][3][9].item<float>(), -1);
}

TEST(TensorBundle, ASliceCrossesWithoutTheRestOfItsStorageUnlessAsked) {
  EXPECT_EQ(Packed({{grid()[4]}}).header.spans(0).size(), 10 * sizeof(float));
  EXPECT_EQ(Packed({{grid()[4]}, true}).read()[0].storage_offset(), 40);
}

TEST(TensorBundle, RefusesAHeaderThatReachesOutsideThePayload) {
  Packed packed({{grid()}});
  packed.header.mutable_tensors(0)->set_offset(1);
  EXPECT_THROW(packed.read(), Error);
  packed.header.mutable_tensors(0)->set_offset(0);
  packed.header.mutable_spans(0)->set_offset(4);
  EXPECT_THROW(packed.read(), Error);
}

/// Why a header, in protobuf's text format, is refused beside a payload of 64 zeros.
std::string refusal_of_header(const std::string& text) {
  Packed packed({{at::empty({64}, at::kByte).zero_()}});
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &packed.header));
  try {
    packed.read();
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

std::string refusal_of_view(const std::string& fields) {
  return refusal_of_header("spans { size: 64 } tensors { " + fields + " }");
}

using testing::HasSubstr;

TEST(TensorBundle, RefusesASpanThatIsMissingOrOverlaps) {
  EXPECT_THAT(refusal_of_view("dtype: 'int8' span: 1"), HasSubstr("span 1, and there are 1"));
  EXPECT_THAT(refusal_of_header("spans { size: 9 } spans { offset: 8 size: 1 }"),
              HasSubstr("starts at 8, before the last one ends at 9"));
}

TEST(TensorBundle, RefusesAMisalignedTensor) {
  EXPECT_THAT(refusal_of_header("spans { offset: 4 size: 8 } tensors { dtype: 'int64' }"),
              HasSubstr("misaligned"));
}

TEST(TensorBundle, ATensorThatIsMisalignedAtTheSenderArrivesAligned) {
  const at::Tensor bytes = at::arange(17, at::kByte);
  const at::Tensor sent = at::from_blob(bytes.data_ptr<uint8_t>() + 1, {2}, at::kLong);
  const at::Tensor received = Packed({{sent}}).read()[0];
  EXPECT_EQ(place_in_cache_line(received), 0);
  EXPECT_EQ(std::memcmp(received.const_data_ptr(), sent.const_data_ptr(), sent.nbytes()), 0);
}

TEST(TensorBundle, RefusesQuantizedDtypesAndFlagsThatADtypeCannotHave) {
  EXPECT_THAT(refusal_of_view("dtype: 'qint8'"), HasSubstr("quantized"));
  EXPECT_THAT(refusal_of_view("dtype: 'float32' conjugate: true"), HasSubstr("be conjugate"));
  EXPECT_THAT(refusal_of_view("dtype: 'bool' negative: true"), HasSubstr("be negative"));
  EXPECT_EQ(refusal_of_view("dtype: 'float32' negative: true"), "accepted");
}

TEST(TensorBundle, RefusesSizesAndStridesThatOverflow) {
  for (const std::string layout : {"sizes: [0x100000000, 0x100000000] strides: [0, 0]",
                                   "sizes: [0x4000000000000000] strides: [0]",
                                   "sizes: [0, 0x100000000, 0x100000000] strides: [0, 0, 0]",
                                   "sizes: [5] strides: [0x4000000000000000]",
                                   "sizes: [0, 5] strides: [1, 0x4000000000000000]"}) {
    EXPECT_THAT(refusal_of_view("dtype: 'float32' " + layout), HasSubstr("impossible")) << layout;
  }
  EXPECT_THAT(refusal_of_view("dtype: 'float32' offset: 0x7fffffffffffffff"), HasSubstr("not fit"));
}

TEST(TensorBundle, RefusesAnOffsetOnAnEmptyTensor) {
  EXPECT_THAT(refusal_of_view("dtype: 'int8' sizes: 0 strides: 1 offset: 99"), HasSubstr("empty"));
}

TEST(TensorBundle, CarriesAtMost64Dimensions) {
  const at::Tensor deepest = at::empty(std::vector<int64_t>(64, 1));
  EXPECT_THROW(Packed({{deepest.unsqueeze(0)}}), Error);
  Packed packed({{deepest}});
  EXPECT_EQ(packed.read()[0].dim(), 64);
  packed.header.mutable_tensors(0)->add_sizes(1);
  packed.header.mutable_tensors(0)->add_strides(1);
  EXPECT_THROW(packed.read(), Error);
}

TEST(TensorBundle, RefusesSelectedRowsThatAreNestedFlaggedOrTooTall) {
  const std::string rows = "dtype: 'float32' sizes: [1, 4] strides: [4, 1] ";
  const std::string ids = "selected_rows { ids { dtype: 'int64' sizes: [1, 1] strides: [1, 1] ";
  EXPECT_EQ(refusal_of_view(rows + ids + "} height: 1 }"), "accepted");
  EXPECT_THAT(refusal_of_view(ids + "} height: 1 }"), HasSubstr("unknown dtype"));
  EXPECT_THAT(refusal_of_view(rows + ids + "selected_rows {} } height: 1 }"),
              HasSubstr("ids that are selected rows"));
  EXPECT_THAT(refusal_of_view(rows + ids + "} height: 1 } negative: true"),
              HasSubstr("conjugate or negative"));
  EXPECT_THAT(refusal_of_view(rows + ids + "} height: 0x4000000000000000 }"),
              HasSubstr("impossible sizes"));
}

}  // namespace
}  // namespace tugline
