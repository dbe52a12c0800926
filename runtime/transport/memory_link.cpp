#include "runtime/transport/memory_link.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/base/error.h"
#include "runtime/base/forks.h"
#include "runtime/tensor/bundle.h"

namespace tugline {
namespace {

using FrameLength = uint32_t;

/// The first word of a block: the sender sets it, and the receiver clears it.
using InUse = std::atomic<uint32_t>;
constexpr size_t kPayloadOffset = kPayloadAlignment;

constexpr size_t kQueueBytes = ShmQueue::bytes_for(MemoryLink::kQueueCapacity);

size_t queue_bytes() { return (kQueueBytes + page_size() - 1) / page_size() * page_size(); }

/// Gives a block back to its sender when the last tensor in it dies.
class Lease {
 public:
  Lease(std::shared_ptr<Mapping> block, bool one_off)
      : block_(std::move(block)), one_off_(one_off) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() {
    // The block is shared with the parent, which may still read it.
    if (!home_.is_current()) return;
    if (one_off_) block_->discard_all_but_first_page();
    block_->as<InUse>().store(0, std::memory_order_release);
  }

 private:
  std::shared_ptr<Mapping> block_;
  bool one_off_;
  OwningProcess home_;
};

}  // namespace

FileDescriptor MemoryLink::make_outbox() { return make_memory_file(queue_bytes()); }

MemoryLink::MemoryLink(FileDescriptor outbox, FileDescriptor inbox, FileDescriptor peer_doorbell)
    : outbox_(std::move(outbox)),
      inbox_(std::move(inbox)),
      out_memory_(outbox_, 0, kQueueBytes),
      in_memory_(inbox_, 0, kQueueBytes),
      out_queue_(out_memory_.bytes()),
      in_queue_(in_memory_.bytes()),
      peer_doorbell_(std::move(peer_doorbell)),
      outbox_bytes_(queue_bytes()) {}

const MemoryLink::Block& MemoryLink::claim_block(size_t bytes) {
  const size_t size = std::bit_ceil(std::max(bytes, page_size()));
  std::vector<Block>& blocks = own_blocks_[size];
  auto block = std::ranges::find_if(blocks, [](const Block& candidate) {
    return candidate.mapping->as<InUse>().load(std::memory_order_acquire) == 0;
  });
  if (block == blocks.end()) {
    resize_memory_file(outbox_, outbox_bytes_ + size);
    block = blocks.insert(block,
                          {outbox_bytes_, std::make_unique<Mapping>(outbox_, outbox_bytes_, size)});
    outbox_bytes_ += size;
  }
  block->mapping->as<InUse>().store(1, std::memory_order_relaxed);
  return *block;
}

void MemoryLink::send(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off) {
  if (bundle != nullptr) {
    BundleWriter writer(*bundle);
    const Block& block = claim_block(kPayloadOffset + writer.payload_size());
    writer.write_payload(&block.mapping->bytes()[kPayloadOffset]);
    pb::Attachment& place = *envelope.mutable_attachment();
    place.set_offset(block.offset);
    place.set_size(block.mapping->bytes().size());
    place.set_one_off(one_off);
    *place.mutable_header() = std::move(writer).header();
  }
  const auto length = static_cast<FrameLength>(envelope.ByteSizeLong());
  backlog_.append(reinterpret_cast<const char*>(&length), sizeof length);
  envelope.AppendToString(&backlog_);
  flush();
}

void MemoryLink::flush() {
  if (backlog_.empty()) return;
  backlog_.erase(0, out_queue_.write(std::as_bytes(std::span(backlog_))));
  peer_doorbell_.ring();
}

bool MemoryLink::needs_service() const {
  return in_queue_.has_bytes() || (must_be_polled() && out_queue_.has_room());
}

bool MemoryLink::receive(pb::Envelope& envelope, BundlePtr& bundle) {
  FrameLength length = 0;
  auto has_frame = [&] {
    const size_t unparsed = received_.size() - parsed_bytes_;
    if (unparsed < sizeof length) return false;
    std::memcpy(&length, &received_[parsed_bytes_], sizeof length);
    return unparsed - sizeof length >= length;
  };
  if (!has_frame()) {
    flush();
    received_.erase(0, std::exchange(parsed_bytes_, 0));
    const size_t kept = received_.size();
    received_.resize(kept + in_queue_.size());
    in_queue_.read(std::as_writable_bytes(std::span(received_)).subspan(kept));
    if (!has_frame()) return false;
  }
  const char* frame = &received_[parsed_bytes_ + sizeof length];
  parsed_bytes_ += sizeof length + length;
  TUGLINE_CHECK(envelope.ParseFromArray(frame, static_cast<int>(length)),
                "a peer sent an unreadable envelope");
  bundle = envelope.has_attachment() ? open_block(envelope.attachment()) : nullptr;
  return true;
}

BundlePtr MemoryLink::open_block(const pb::Attachment& block) {
  std::shared_ptr<Mapping>& mapping = peer_blocks_[block.offset()];
  if (!mapping) mapping = std::make_shared<Mapping>(inbox_, block.offset(), block.size());
  return read_bundle(block.header(), mapping->bytes().subspan(kPayloadOffset),
                     std::make_shared<Lease>(mapping, block.one_off()));
}

}  // namespace tugline
