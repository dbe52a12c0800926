#pragma once

#include <array>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "runtime/kernels/kv_cache.h"

namespace tugline {

/// The blocks that hold one sequence's tokens, in order.
struct BlockTable {
  std::vector<int32_t> blocks;
  /// So many of them are in the prefix cache, or have an equal there. `prefix` names their tokens.
  int64_t published = 0;
  uint64_t prefix = 0;
};

/// Hands out the blocks of the KV cache, which have the same numbers on all ranks. A full block can
/// be published, and is then shared by all sequences that begin with the same tokens. It stays
/// cached after its last user, until its memory is needed. Tokens are compared, never just hashed.
class BlockManager {
 public:
  /// Unless it `fills_up`, it touches new memory only while few blocks are cached and unused: no
  /// more than have ever been in use at once, or than hold some thousand tokens.
  BlockManager(int64_t capacity, bool fills_up) : capacity_(capacity), fills_up_(fills_up) {}

  int64_t used() const { return used_; }
  int64_t available() const { return capacity_ - used_; }

  /// Begins an empty table with the cached blocks for the longest prefix of `tokens` that the
  /// program `part` has computed. Returns how many tokens those hold.
  int64_t reuse_prefix(BlockTable& table, int part, std::span<const int64_t> tokens);
  /// Gives the table `count` blocks in all. Returns false, and does nothing, if there are too few.
  bool grow(BlockTable& table, int64_t count);
  /// Offers the full blocks of `tokens`. They must be computed before any later batch reads them.
  void publish(BlockTable& table, std::span<const int64_t> tokens);
  void free(BlockTable& table);
  /// Empties the prefix cache.
  void forget_prefixes();

 private:
  /// The prefix before a block, and the block's tokens.
  using Key = std::pair<uint64_t, std::array<int64_t, kKvBlockSize>>;
  struct Block {
    int users = 0;
    /// If it is published: its entry, and the name of the prefix that ends with it. No name is used
    /// twice, so the blocks after an evicted one are never found again.
    std::optional<std::map<Key, int32_t>::iterator> entry;
    uint64_t prefix = 0;
    std::list<int32_t>::iterator place_among_idle;
  };

  static Key key_of(const BlockTable& table, std::span<const int64_t> tokens);
  int32_t unused_block();
  void evict_oldest();

  int64_t capacity_;
  bool fills_up_;
  std::vector<Block> blocks_;
  std::vector<int32_t> empty_;
  /// The published blocks without users, least recently used first.
  std::list<int32_t> idle_;
  std::map<Key, int32_t> published_;
  int64_t used_ = 0;
  int64_t most_used_ = 0;
  /// The names below this stand for the empty prefix of each program.
  uint64_t last_prefix_ = uint64_t{1} << 32;
};

}  // namespace tugline
