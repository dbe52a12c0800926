#include "tests/simulated_gpu/graph.h"

#include "tests/simulated_gpu/counters.h"
#include "tests/simulated_gpu/generator.h"

namespace tugline::simulated {
namespace {

thread_local Recording* threads_recording = nullptr;

class Graph final : public DeviceGraph {
 public:
  ~Graph() override {
    if (queue_ != nullptr && queue_->recording == recording_.get())
      abort_with("a graph is destroyed while it records");
  }

  void begin(DeviceGraph* sharing) override {
    StreamQueue& queue = current_queue(-1);
    TORCH_CHECK(queue.stream.id() != 0, "simulated GPU: the default stream cannot be recorded");
    TORCH_CHECK(queue_ == nullptr, "simulated GPU: a graph is recorded twice");
    TORCH_CHECK(queue.recording == nullptr && threads_recording == nullptr,
                "simulated GPU: a recording begins inside another");
    queue_ = &queue;
    recording_->pool = sharing != nullptr ? dynamic_cast<Graph&>(*sharing).recording_->pool
                                          : std::make_shared<Pool>();
    recording_->generator = new_generator(-1);
    queue.recording = threads_recording = recording_.get();
  }

  at::Generator seek(uint64_t offset) override {
    TORCH_CHECK(offset > std::exchange(last_offset_, offset), "simulated GPU: an offset falls");
    recording_->offset = offset;
    return recording_->generator;
  }

  void end() override {
    TORCH_CHECK(threads_recording == recording_.get(),
                "simulated GPU: a recording ends that this thread has not begun");
    queue_->recording = threads_recording = nullptr;
    TORCH_CHECK(queue_ == &current_queue(-1), "simulated GPU: a recording ends on another stream");
    TORCH_CHECK(recording_->failure.empty(), recording_->failure);
    is_complete_ = true;
    count(kCaptures);
  }

  void replay(uint64_t seed) override {
    TORCH_CHECK(is_complete_, "simulated GPU: a graph is replayed without a good recording");
    refuse_while_recording("a replay");
    StreamQueue& queue = current_queue(queue_->stream.device_index());
    count(kReplays);
    recording_->seed = seed;
    recording_->pool->poison_all_but(*recording_);
    for (const Launch& work : recording_->launches) {
      enqueue(queue, work.name, work.touches);
      work.run();
    }
  }

 private:
  std::shared_ptr<Recording> recording_ = std::make_shared<Recording>();
  StreamQueue* queue_ = nullptr;
  bool is_complete_ = false;
  uint64_t last_offset_ = 0;
};

}  // namespace

bool launch(StreamQueue& queue, Launch work) {
  if (queue.recording != nullptr) {
    queue.recording->launches.push_back(std::move(work));
    return false;
  }
  enqueue(queue, work.name, work.touches);
  work.run();
  return true;
}

void refuse_while_recording(const std::string& what) {
  if (threads_recording == nullptr) return;
  const std::string cause = "simulated GPU: " + what + " cannot be recorded in a graph";
  if (threads_recording->failure.empty()) threads_recording->failure = cause;
  TORCH_CHECK(false, cause);
}

std::unique_ptr<DeviceGraph> new_graph() { return std::make_unique<Graph>(); }

}  // namespace tugline::simulated
