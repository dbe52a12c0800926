#include "tests/simulated_gpu/streams.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <unordered_map>

#include "tests/simulated_gpu/counters.h"
#include "tests/simulated_gpu/graph.h"

namespace tugline::simulated {
namespace {

// As in torch, so a 33rd stream is the first one again.
constexpr int kStreamsInPool = 32;

struct Unfinished {
  Moment moment;
  const void* subject;
  std::function<void()> finish;
};

struct Queues {
  std::recursive_mutex mutex;
  std::unordered_map<c10::Stream, StreamQueue> by_stream;
  std::map<std::pair<c10::DeviceIndex, bool>, int> taken_from_pool;
  Clock host;
  std::vector<Unfinished> unfinished;
};

/// Never destroyed: tensors die after the statics have.
Queues& queues() {
  static auto* const all = new Queues;
  return *all;
}

thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, 128> current_streams{};

c10::Device resolved(c10::DeviceIndex index) { return {kType, index < 0 ? current_device : index}; }

void finish_those(const std::function<bool(const Unfinished&)>& is_due) {
  std::vector<Unfinished> later;
  for (Unfinished& entry : queues().unfinished) {
    if (is_due(entry)) {
      entry.finish();
    } else {
      later.push_back(std::move(entry));
    }
  }
  queues().unfinished = std::move(later);
}

/// The first query never finds the work done.
bool ask_whether_done(const Clock& work, Clock& asked) {
  refuse_while_recording("a query");
  const auto lock = lock_gpus();
  show_to_host(std::exchange(asked, work));
  return seen_by_host().covers(work);
}

struct EventState {
  Clock clock;
  Clock asked;
};

class Streams final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  /// Otherwise autograd would start a thread for each, also for a model on the CPU.
  c10::DeviceIndex deviceCount() const noexcept override { return 0; }

  c10::Device getDevice() const override { return resolved(-1); }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    device = resolved(device.index());
    return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(device.index()));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolved(device.index()));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool has_priority) const override {
    device = resolved(device.index());
    const auto lock = lock_gpus();
    const int place = queues().taken_from_pool[{device.index(), has_priority}]++ % kStreamsInPool;
    return c10::Stream(c10::Stream::UNSAFE, device,
                       1 + place + (has_priority ? kStreamsInPool : 0));
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return getStreamFromGlobalPool(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = getStream(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override {
    StreamQueue& queue = queue_of(stream);
    return ask_whether_done(queue.clock, queue.asked);
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    wait_for(queue_of(stream), "synchronize");
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    const auto lock = lock_gpus();
    wait_for(current_queue(index), "synchronize");
    for (const auto& [stream, queue] : queues().by_stream) {
      if (stream.device() == resolved(index)) show_to_host(queue.clock);
    }
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "an event of GPU ", +index,
                " is recorded on ", stream);
    const auto lock = lock_gpus();
    StreamQueue& queue = queue_of(stream);
    if (queue.recording != nullptr) refuse_while_recording("an event");
    if (*event == nullptr) *event = new EventState;
    queue.advance();
    *static_cast<EventState*>(*event) = {queue.clock, {}};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event == nullptr) return;
    const auto lock = lock_gpus();
    StreamQueue& queue = queue_of(stream);
    if (queue.recording != nullptr) refuse_while_recording("a wait for an event");
    queue.clock.join(static_cast<EventState*>(event)->clock);
  }
  bool queryEvent(void* event) const override {
    auto* state = static_cast<EventState*>(event);
    return state == nullptr || ask_whether_done(state->clock, state->asked);
  }
  void synchronizeEvent(void* event) const override {
    refuse_while_recording("synchronize, which waits for the device,");
    count(kHostSyncs);
    if (event != nullptr) show_to_host(static_cast<EventState*>(event)->clock);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<EventState*>(event);
  }
};

}  // namespace

std::unique_lock<std::recursive_mutex> lock_gpus() { return std::unique_lock(queues().mutex); }

void abort_with(const std::string& cause) {
  std::fprintf(stderr, "simulated GPU: %s\n", cause.c_str());
  std::abort();
}

void Clock::join(const Clock& other) {
  ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
  for (size_t i = 0; i < other.ticks_.size(); ++i) ticks_[i] = std::max(ticks_[i], other.ticks_[i]);
}

void Clock::join(Moment moment) {
  const size_t number = moment.queue->number;
  ticks_.resize(std::max(ticks_.size(), number + 1));
  ticks_[number] = std::max(ticks_[number], moment.tick);
}

bool Clock::covers(const Clock& other) const {
  for (size_t i = 0; i < other.ticks_.size(); ++i) {
    if (other.ticks_[i] > (i < ticks_.size() ? ticks_[i] : 0)) return false;
  }
  return true;
}

bool Clock::covers(Moment moment) const {
  const size_t number = moment.queue->number;
  return moment.tick <= (number < ticks_.size() ? ticks_[number] : 0);
}

Moment StreamQueue::advance() {
  ++tick;
  clock.join(now());
  clock.join(seen_by_host());
  return now();
}

StreamQueue& queue_of(c10::Stream stream) {
  const auto lock = lock_gpus();
  auto& by_stream = queues().by_stream;
  return by_stream.try_emplace(stream, StreamQueue{stream, by_stream.size()}).first->second;
}

StreamQueue& current_queue(c10::DeviceIndex device) {
  return queue_of(Streams().getStream({kType, device}));
}

const Clock& seen_by_host() { return queues().host; }

void show_to_host(const Clock& done) {
  const auto lock = lock_gpus();
  queues().host.join(done);
  finish_those([](const Unfinished& entry) { return seen_by_host().covers(entry.moment); });
}

void wait_for(StreamQueue& queue, const std::string& what) {
  refuse_while_recording(what + ", which waits for the device,");
  count(kHostSyncs);
  show_to_host(queue.clock);
}

void when_seen(Moment moment, const void* subject, std::function<void()> finish) {
  const auto lock = lock_gpus();
  if (seen_by_host().covers(moment)) return finish();
  queues().unfinished.push_back({moment, subject, std::move(finish)});
}

void finish_early(const void* subject, const Clock& done) {
  const auto lock = lock_gpus();
  finish_those([&](const Unfinished& entry) {
    return entry.subject == subject && done.covers(entry.moment);
  });
}

void register_streams() { c10::impl::registerDeviceGuard(kType, new Streams); }

}  // namespace tugline::simulated
