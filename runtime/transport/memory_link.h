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
/// Each direction is one memory file: a queue of length-prefixed envelopes, then blocks for
/// tensors. The sender copies a bundle into a block, and the receiver computes on it in place. The
/// block is reused once the last tensor that views it is freed, so the graph's credits bound the
/// memory.
class MemoryLink final : public Link {
 public:
  static constexpr size_t kQueueCapacity = size_t{32} * 1024;

  /// Creates the memory file for the direction in which this process writes.
  static FileDescriptor make_outbox();

  MemoryLink(FileDescriptor outbox, FileDescriptor inbox, FileDescriptor peer_doorbell);

  void send(pb::Envelope& envelope, const TensorBundle* bundle, bool one_off) override;
  /// Also continues sends for which the queue had no room.
  bool receive(pb::Envelope& envelope, BundlePtr& bundle) override;
  bool needs_service() const override;
  /// The peer does not ring the doorbell when it makes room in the queue.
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
  ShmQueue out_queue_;
  ShmQueue in_queue_;
  Doorbell peer_doorbell_;
  size_t outbox_bytes_;
  /// Keyed by size, which is a power of two: the pages that a bundle does not touch cost nothing.
  std::map<size_t, std::vector<Block>> own_blocks_;
  /// Keyed by offset.
  std::unordered_map<size_t, std::shared_ptr<Mapping>> peer_blocks_;
  std::string backlog_;
  std::string received_;
  size_t parsed_bytes_ = 0;
};

}  // namespace tugline
