#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "tests/simulated_gpu/streams.h"

/// A device address is a host address with a high bit set, so the host faults if it dereferences
/// one.
namespace tugline::simulated {

struct Access {
  Moment moment;
  size_t begin;
  size_t end;
  bool writes;
  std::string by;
};

struct Block;

/// The memory of some graphs. As in torch, it holds the most that was ever in use at once, until
/// the graphs and all that they made are gone.
struct Pool {
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool();

  /// A replay may overwrite what the other graphs have made.
  void poison_all_but(const Recording& replayed) const;

  size_t in_use = 0;
  size_t held = 0;
  std::vector<std::weak_ptr<Block>> blocks;
};

/// One allocation, on a GPU or pinned. It starts as NaNs.
struct Block {
  explicit Block(size_t size);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  std::span<std::byte> bytes;
  /// The stream whose next allocation would get the memory. Null if it is pinned.
  StreamQueue* home = nullptr;
  std::vector<Access> accesses;
  /// The allocator waits for these streams, and for this work, before it reuses the memory.
  std::vector<StreamQueue*> recorded;
  Clock awaited;
  bool is_freed = false;
  /// Set if it was allocated while recording.
  std::optional<std::weak_ptr<Recording>> graph;
  /// It is set until the block is freed.
  std::shared_ptr<Pool> pool;
};

/// The part of a block that a kernel uses. It does not keep the block from being freed.
struct Touch {
  std::shared_ptr<Block> block;
  size_t begin;
  size_t end;
  bool writes;
};

int gpu_count();
bool is_on_gpu(const at::Tensor& tensor);
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
std::byte* host_address(const void* address);
/// Null unless the address lies in a live block.
std::shared_ptr<Block> block_at(const void* address);
/// The host's bytes from a dense tensor's first element to the end of its last.
std::span<std::byte> reach_of(const at::Tensor& tensor);

void add_touch(std::vector<Touch>& touches, const at::Tensor& tensor, bool writes);
/// Puts `name` in the stream's queue. Throws if it could race with another stream.
Moment enqueue(StreamQueue& queue, const std::string& name, std::span<const Touch> touches);

/// The tensor's block, or null if its storage only borrows the memory. torch's allocator ignores
/// `record_stream` on such a tensor.
std::shared_ptr<Block> block_owned_by(const at::Tensor& tensor);

}  // namespace tugline::simulated

/// The most device memory that this process has held since the last call. `SIMULATED_GPU_BYTES` is
/// the most that it may hold.
extern "C" uint64_t simulated_gpu_peak_bytes();
