#include "runtime/compiler/cost/hardware.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace tugline {
namespace {

// A thread is worth waking only for this much work.
constexpr double kGrainSeconds = 8e-6;
constexpr double kForkJoinSeconds = 2e-6;
// n threads are n to this power times as fast, since they wait for each other after each op, and
// read what other cores have written.
constexpr double kArithmeticScaling = 0.9;
constexpr double kMemoryScaling = 0.8;
// The first bucket of a pass is ready late, and the last when the pass is over.
constexpr double kOverlappedShare = 0.6;

struct LinkFigures {
  double latency_seconds;
  double bytes_per_second;
  double busy_share;
};

// By processor, within a host and between hosts: shared memory and 10 Gbit/s Ethernet, and then
// NVLink and 400 Gbit/s for each GPU.
constexpr std::array<std::array<LinkFigures, 2>, 2> kLinks{
    {{{{10e-6, 4e9, 1}, {100e-6, 1.1e9, 0.4}}}, {{{10e-6, 300e9, 0.1}, {30e-6, 40e9, 0.05}}}}};

}  // namespace

double seconds_on(const Hardware& hardware, const OpTime& time) {
  const double work = time.arithmetic + time.memory;
  const double threads = std::min<double>(hardware.threads, std::floor(work / kGrainSeconds));
  if (hardware.processor == Processor::kGpu || threads <= 1) return time.total(hardware.processor);
  return time.serial + kForkJoinSeconds + time.arithmetic / std::pow(threads, kArithmeticScaling) +
         time.memory / std::pow(threads, kMemoryScaling);
}

Interconnect::Interconnect(const Hardware& hardware, int span) {
  const LinkFigures& link =
      kLinks.at(static_cast<size_t>(hardware.processor)).at(span > hardware.ranks_per_host ? 1 : 0);
  latency_seconds_ = link.latency_seconds;
  bytes_per_second_ = link.bytes_per_second;
  busy_share_ = link.busy_share;
}

double Interconnect::send_seconds(double bytes) const {
  return latency_seconds_ + bytes / bytes_per_second_;
}

double Interconnect::collective_seconds(double bytes, int ranks, double calls) const {
  return calls * latency_seconds_ * std::log2(ranks) +
         bytes * (ranks - 1) / ranks / bytes_per_second_;
}

double Interconnect::exposed_seconds(double transfer, double compute) const {
  return std::max(busy_share_ * transfer, transfer - kOverlappedShare * compute);
}

}  // namespace tugline
