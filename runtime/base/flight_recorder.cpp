#include "runtime/base/flight_recorder.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <mutex>
#include <sstream>
#include <system_error>

#include "runtime/base/forks.h"
#include "runtime/base/text.h"

namespace tugline::flight_recorder {
namespace {

constexpr size_t kKeptBytes = 3072;
constexpr size_t kReportedLines = 12;
constexpr size_t kNameWords = 6;
constexpr auto kRelaxed = std::memory_order_relaxed;

/// A page whose bytes are all zero is a valid, empty record.
struct Page {
  std::atomic<uint64_t> steps_begun;
  std::array<std::atomic<uint64_t>, kNameWords> task;
  std::atomic<int> micro_batch;
  std::atomic<bool> is_in_task;
  uint64_t written;
  std::array<char, kKeptBytes> text;
};

Page private_page;
Page* own_page = &private_page;
ForkSafeMutex<> text_mutex;

Page* map_page(const FileDescriptor& file) {
  void* address = mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  return address == MAP_FAILED ? nullptr : static_cast<Page*>(address);
}

std::string format_activity(const Page& page) {
  const uint64_t steps = page.steps_begun.load(kRelaxed);
  if (steps == 0) return "";
  std::array<char, sizeof page.task + 1> name{};
  for (size_t i = 0; i < kNameWords; ++i) {
    const uint64_t word = page.task[i].load(kRelaxed);
    std::memcpy(&name[i * sizeof word], &word, sizeof word);
  }
  std::string step = cat("\n  had begun step ", steps);
  if (name[0] == '\0') return step;
  return cat(step, page.is_in_task.load(kRelaxed) ? ", and was running " : ", and last ran ",
             name.data(), " on micro-batch ", page.micro_batch.load(kRelaxed));
}

std::string format_lines(const Page& page) {
  const uint64_t end = page.written;
  std::stringstream kept;
  for (uint64_t at = end - std::min(end, kKeptBytes); at < end; ++at) {
    const char byte = page.text[at % kKeptBytes];
    const bool is_control = static_cast<unsigned char>(byte) < ' ';
    kept << (byte == '\n' || byte == '\r' ? '\n' : is_control ? ' ' : byte);
  }
  std::deque<std::string> lines;
  for (std::string line; std::getline(kept, line);) {
    if (!line.empty()) lines.push_back(std::move(line));
    if (lines.size() > kReportedLines) lines.pop_front();
  }
  std::string report;
  for (const std::string& line : lines) report.append("\n  ").append(line);
  return report;
}

std::string format_page(const Page& page) {
  const std::string report = format_lines(page) + format_activity(page);
  return report.empty() ? "" : "\nIts last log lines:" + report;
}

}  // namespace

FileDescriptor make_file() {
  FileDescriptor file(memfd_create("tugline-flight-recorder", MFD_CLOEXEC));
  if (file.get() < 0 || ftruncate(file.get(), sizeof(Page)) != 0)
    throw std::system_error(errno, std::generic_category(),
                            "cannot create a node's flight recorder");
  return file;
}

void attach_file(const FileDescriptor& file) {
  if (Page* shared = map_page(file)) own_page = shared;
}

void add(std::string_view text) {
  const std::scoped_lock lock(text_mutex);
  for (const char byte : text) own_page->text[own_page->written++ % kKeptBytes] = byte;
}

void begin_step(uint64_t step) {
  own_page->task[0].store(0, kRelaxed);
  own_page->steps_begun.store(step + 1, kRelaxed);
}

void begin_task(std::string_view name, int micro_batch) {
  std::array<uint64_t, kNameWords> words{};
  name.copy(reinterpret_cast<char*>(words.data()), sizeof words);
  for (size_t i = 0; i < kNameWords; ++i) own_page->task[i].store(words[i], kRelaxed);
  own_page->micro_batch.store(micro_batch, kRelaxed);
  own_page->is_in_task.store(true, kRelaxed);
}

void end_task() { own_page->is_in_task.store(false, kRelaxed); }

std::string dump() {
  const std::scoped_lock lock(text_mutex);
  return format_page(*own_page);
}

std::string dump_file(const FileDescriptor& file) {
  Page* page = map_page(file);
  if (page == nullptr) return "";
  std::string report = format_page(*page);
  munmap(page, sizeof(Page));
  return report;
}

}  // namespace tugline::flight_recorder
