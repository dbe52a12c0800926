#include "tests/simulated_gpu/counters.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#include "runtime/base/error.h"
#include "runtime/base/file_descriptor.h"

namespace tugline::simulated {
namespace {

uint64_t* make_counters() {
  const char* folder = std::getenv("SIMULATED_GPU_STATS");
  if (folder == nullptr) return new uint64_t[kCounters]{};
  constexpr size_t kBytes = kCounters * sizeof(uint64_t);
  const FileDescriptor file(
      open(cat(folder, "/", getpid()).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  check_system_call(file.get() >= 0 && ftruncate(file.get(), kBytes) == 0,
                    "make a file in SIMULATED_GPU_STATS");
  void* counters = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  check_system_call(counters != MAP_FAILED, "map the simulated GPU's counters");
  return static_cast<uint64_t*>(counters);
}

}  // namespace

void count(Counter counter, uint64_t amount) {
  std::atomic_ref(simulated_gpu_counts()[counter]) += amount;
}

}  // namespace tugline::simulated

uint64_t* simulated_gpu_counts() {
  static uint64_t* const counters = tugline::simulated::make_counters();
  return counters;
}
