#include "tests/simulated_gpu/memory.h"

#include <ATen/EmptyTensor.h>

#include <cstring>
#include <map>

#include "tests/simulated_gpu/graph.h"

namespace tugline::simulated {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 60U;
constexpr std::align_val_t kBlockAlignment{512};

uintptr_t number_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }

std::byte* address_of(uintptr_t number) {
  return reinterpret_cast<std::byte*>(number);  // NOLINT(performance-no-int-to-ptr)
}

/// By the address that tensors have.
std::map<uintptr_t, std::shared_ptr<Block>>& live_blocks() {
  static auto* const blocks = new std::map<uintptr_t, std::shared_ptr<Block>>;
  return *blocks;
}

size_t held_bytes = 0;
size_t peak_bytes = 0;

void hold(size_t bytes) {
  const char* limit = std::getenv("SIMULATED_GPU_BYTES");
  TORCH_CHECK_WITH(OutOfMemoryError, limit == nullptr || held_bytes + bytes <= std::stoull(limit),
                   "simulated GPU: out of memory for ", bytes, " bytes beside ", held_bytes);
  peak_bytes = std::max(peak_bytes, held_bytes += bytes);
}

void check_reusable(const Block& block) {
  Clock safe = block.awaited;
  safe.join(seen_by_host());
  safe.join(block.home->clock);
  for (const StreamQueue* queue : block.recorded) safe.join(queue->clock);
  for (const Access& access : block.accesses) {
    if (safe.covers(access.moment)) continue;
    abort_with(c10::str(block.bytes.size(), " bytes of ", block.home->stream, " are freed while ",
                        access.by, " may be using them on ", access.moment.queue->stream,
                        "; record_stream or an event is missing"));
  }
}

void free_block(void* address) {
  const auto lock = lock_gpus();
  const auto entry = live_blocks().extract(number_of(address));
  Block& block = *entry.mapped();
  block.is_freed = true;
  if (block.home != nullptr) (block.pool ? block.pool->in_use : held_bytes) -= block.bytes.size();
  block.pool = nullptr;
  if (block.home != nullptr && !block.graph) check_reusable(block);
}

class BlockAllocator final : public c10::Allocator {
 public:
  explicit BlockAllocator(bool is_pinned) : is_pinned_(is_pinned) {}

  c10::DataPtr allocate(size_t size) override {
    StreamQueue* home = is_pinned_ ? nullptr : &current_queue(-1);
    const c10::Device device = is_pinned_ ? c10::kCPU : home->stream.device();
    TORCH_CHECK(device.index() < gpu_count(), "there is no simulated GPU ", +device.index());
    if (size == 0) return {nullptr, device};
    const auto block = std::make_shared<Block>(size);
    const auto lock = lock_gpus();
    block->home = home;
    if (home != nullptr && home->recording != nullptr) {
      Pool& pool = *home->recording->pool;
      const size_t wanted = std::max(pool.held, pool.in_use + size);
      hold(wanted - pool.held);
      pool.held = wanted;
      pool.in_use += size;
      pool.blocks.push_back(block);
      block->pool = home->recording->pool;
      block->graph = home->recording->weak_from_this();
    } else if (home != nullptr) {
      hold(size);
      block->accesses.push_back({home->now(), 0, size, true, "the memory's last owner"});
    }
    const uintptr_t number = number_of(block->bytes.data()) | (is_pinned_ ? 0 : kDeviceBit);
    live_blocks()[number] = block;
    return {address_of(number), address_of(number), free_block, device};
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    std::memcpy(host_address(target), host_address(source), size);
  }

 private:
  bool is_pinned_;
};

void check_touch(const StreamQueue& queue, const std::string& name, const Touch& touch) {
  const Block& block = *touch.block;
  TORCH_CHECK(!block.is_freed || (block.graph && !block.graph->expired()), "simulated GPU: ", name,
              " is replayed on memory that has been freed");
  for (const Access& earlier : block.accesses) {
    const bool conflicts =
        (earlier.writes || touch.writes) && earlier.begin < touch.end && touch.begin < earlier.end;
    TORCH_CHECK(!conflicts || queue.clock.covers(earlier.moment), "simulated GPU: a race: ", name,
                touch.writes ? " writes" : " reads", " on ", queue.stream, " what ", earlier.by,
                earlier.writes ? " writes" : " reads", " on ", earlier.moment.queue->stream,
                ", and no event orders them");
  }
}

}  // namespace

Pool::~Pool() {
  const auto lock = lock_gpus();
  held_bytes -= held;
}

void Pool::poison_all_but(const Recording& replayed) const {
  for (const std::weak_ptr<Block>& each : blocks) {
    const std::shared_ptr<Block> block = each.lock();
    if (block && !block->is_freed && block->graph && block->graph->lock().get() != &replayed)
      std::ranges::fill(block->bytes, std::byte{0xff});
  }
}

Block::Block(size_t size)
    : bytes(static_cast<std::byte*>(::operator new(size, kBlockAlignment)), size) {
  std::memset(bytes.data(), 0xff, size);
}

Block::~Block() { ::operator delete(bytes.data(), kBlockAlignment); }

int gpu_count() {
  const char* setting = std::getenv("SIMULATED_GPUS");
  return setting != nullptr ? std::stoi(setting) : 4;
}

bool is_on_gpu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kType;
}

c10::Allocator* device_allocator() {
  static auto* const allocator = new BlockAllocator(false);
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* const allocator = new BlockAllocator(true);
  return allocator;
}

std::byte* host_address(const void* address) {
  return address_of(number_of(address) & ~kDeviceBit);
}

std::shared_ptr<Block> block_at(const void* address) {
  const auto lock = lock_gpus();
  auto entry = live_blocks().upper_bound(number_of(address));
  if (entry == live_blocks().begin()) return nullptr;
  --entry;
  return number_of(address) - entry->first < entry->second->bytes.size() ? entry->second : nullptr;
}

std::span<std::byte> reach_of(const at::Tensor& tensor) {
  return {host_address(tensor.const_data_ptr()),
          at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

void add_touch(std::vector<Touch>& touches, const at::Tensor& tensor, bool writes) {
  if (tensor.is_sparse()) {
    add_touch(touches, tensor._indices(), writes);
    add_touch(touches, tensor._values(), writes);
    return;
  }
  if (tensor.numel() == 0) return;
  const std::shared_ptr<Block> block = block_at(tensor.const_data_ptr());
  TORCH_CHECK(block && block->home && block->home->stream.device() == tensor.device(),
              "simulated GPU: a tensor on ", tensor.device(),
              " points to memory that is freed or elsewhere");
  const std::span<std::byte> reach = reach_of(tensor);
  const size_t begin = reach.data() - block->bytes.data();
  TORCH_CHECK(begin + reach.size() <= block->bytes.size(),
              "simulated GPU: a tensor reaches past its allocation");
  touches.push_back({block, begin, begin + reach.size(), writes});
}

Moment enqueue(StreamQueue& queue, const std::string& name, std::span<const Touch> touches) {
  const auto lock = lock_gpus();
  const Moment moment = queue.advance();
  for (const Touch& touch : touches) check_touch(queue, name, touch);
  for (const Touch& touch : touches) {
    // Whatever would race with one of these also races with the new one.
    std::erase_if(touch.block->accesses, [&](const Access& earlier) {
      return seen_by_host().covers(earlier.moment) ||
             (touch.begin <= earlier.begin && earlier.end <= touch.end &&
              (touch.writes || !earlier.writes) && queue.clock.covers(earlier.moment));
    });
    touch.block->accesses.push_back({moment, touch.begin, touch.end, touch.writes, name});
  }
  return moment;
}

std::shared_ptr<Block> block_owned_by(const at::Tensor& tensor) {
  const c10::DataPtr& data = tensor.storage().data_ptr();
  return data.get_deleter() == free_block ? block_at(data.get()) : nullptr;
}

}  // namespace tugline::simulated

uint64_t simulated_gpu_peak_bytes() {
  using namespace tugline::simulated;
  const auto lock = lock_gpus();
  return std::exchange(peak_bytes, held_bytes);
}
