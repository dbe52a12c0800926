#include "runtime/serving/block_manager.h"

#include <algorithm>
#include <utility>

namespace tugline {

BlockManager::Key BlockManager::key_of(const BlockTable& table, std::span<const int64_t> tokens) {
  Key key{table.prefix, {}};
  std::ranges::copy(tokens.subspan(table.published * kKvBlockSize, kKvBlockSize),
                    key.second.begin());
  return key;
}

int64_t BlockManager::reuse_prefix(BlockTable& table, int part, std::span<const int64_t> tokens) {
  table.prefix = part;
  for (; table.published < std::ssize(tokens) / kKvBlockSize; ++table.published) {
    const auto found = published_.find(key_of(table, tokens));
    if (found == published_.end()) break;
    Block& block = blocks_[table.blocks.emplace_back(found->second)];
    table.prefix = block.prefix;
    if (block.users++ > 0) continue;
    idle_.erase(block.place_among_idle);
    ++used_;
  }
  return table.published * kKvBlockSize;
}

bool BlockManager::grow(BlockTable& table, int64_t count) {
  if (count - std::ssize(table.blocks) > available()) return false;
  for (; std::ssize(table.blocks) < count; most_used_ = std::max(most_used_, ++used_))
    blocks_[table.blocks.emplace_back(unused_block())].users = 1;
  return true;
}

int32_t BlockManager::unused_block() {
  constexpr int64_t kIdleBlocksAlwaysKept = 4096 / kKvBlockSize;
  const bool keeps_idle =
      fills_up_ || std::ssize(idle_) <= std::max(most_used_, kIdleBlocksAlwaysKept);
  if (empty_.empty() && keeps_idle && std::ssize(blocks_) < capacity_) {
    blocks_.emplace_back();
    return static_cast<int32_t>(blocks_.size() - 1);
  }
  if (empty_.empty()) evict_oldest();
  const int32_t block = empty_.back();
  empty_.pop_back();
  return block;
}

void BlockManager::evict_oldest() {
  Block& block = blocks_[empty_.emplace_back(idle_.front())];
  if (const auto entry = std::exchange(block.entry, {})) published_.erase(*entry);
  idle_.pop_front();
}

void BlockManager::publish(BlockTable& table, std::span<const int64_t> tokens) {
  for (; table.published < std::ssize(tokens) / kKvBlockSize; ++table.published) {
    const auto [entry, is_new] =
        published_.try_emplace(key_of(table, tokens), table.blocks[table.published]);
    Block& block = blocks_[entry->second];
    if (is_new) {
      block.entry = entry;
      block.prefix = ++last_prefix_;
    }
    table.prefix = block.prefix;
  }
}

void BlockManager::free(BlockTable& table) {
  // A prefix is of no use without its beginning, so its end is evicted first.
  std::ranges::reverse(table.blocks);
  for (const int32_t index : table.blocks) {
    Block& block = blocks_[index];
    if (--block.users > 0) continue;
    --used_;
    if (block.entry) {
      block.place_among_idle = idle_.insert(idle_.end(), index);
    } else {
      empty_.push_back(index);
    }
  }
  table = {};
}

void BlockManager::forget_prefixes() {
  while (!idle_.empty()) evict_oldest();
  for (Block& block : blocks_) block.entry.reset();
  published_.clear();
}

}  // namespace tugline
