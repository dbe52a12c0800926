#pragma once

#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/transport/doorbell.h"
#include "runtime/transport/link.h"
#include "runtime/transport/shm_queue.h"

namespace tugline {

/// A link to another process on this host.
///
/// Each direction is one memory file: a ring of length-prefixed envelopes, then blocks for tensors.
/// The sender copies a bundle into a block. The receiver computes on it where it lies, and the
/// block is free again when the last tensor that views it dies, so the graph's credits bound it.
class MemoryLink final : public Link {
 public:
  static constexpr size_t kRingCapacity = size_t{32} * 1024;

  /// The file for one direction. Its maker writes to it.
  static FileDescriptor make_outbox();

  MemoryLink(FileDescriptor outbox, FileDescriptor inbox, FileDescriptor peer_doorbell);

  void send(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off) override;
  /// It also goes on with sends that the ring had no room for.
  bool receive(pb::Envelope& envelope, BundlePtr& bundle) override;
  bool needs_service() const override;
  /// The peer does not ring when it makes room.
  bool must_be_polled() const override { return !backlog_.empty(); }

 private:
  struct Block {
    size_t offset;
    std::unique_ptr<Mapping> mapping;
  };

  const Block& claim_block(size_t bytes);
  BundlePtr open_block(const pb::Attachment& block);
  void flush();

  FileDescriptor outbox_;
  FileDescriptor inbox_;
  Mapping out_memory_;
  Mapping in_memory_;
  ShmQueue out_ring_;
  ShmQueue in_ring_;
  Doorbell peer_doorbell_;
  size_t outbox_bytes_;
  /// By size, which is a power of two: the pages that a bundle does not reach cost nothing.
  std::map<size_t, std::vector<Block>> own_blocks_;
  /// By offset.
  std::unordered_map<size_t, std::shared_ptr<Mapping>> peer_blocks_;
  std::string backlog_;
  std::string received_;
  size_t parsed_bytes_ = 0;
};

}  // namespace tugline
