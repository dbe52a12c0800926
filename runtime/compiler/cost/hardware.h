#pragma once

#include "runtime/compiler/cost/cost.h"

/// What threads gain, and what transfers between ranks cost.
namespace tugline {

/// What each rank of a job computes on.
struct Hardware {
  Processor processor = Processor::kCpu;
  int threads = 1;
  /// How many ranks take turns on each core or GPU.
  double oversubscription = 1;
  /// So many consecutive ranks share a host, and with it memory or the GPUs' fast links.
  int ranks_per_host = 1;
};

/// Returns an op's time with all of a rank's threads.
double seconds_on(const Hardware& hardware, const OpTime& time);

/// The links among the ranks of one group.
class Interconnect {
 public:
  /// The group's ranks lie within a block of `span` consecutive ranks.
  Interconnect(const Hardware& hardware, int span);

  double send_seconds(double bytes) const;
  /// The time of a reduce-scatter or an all-gather of `bytes` in all, in so many calls. An
  /// all-reduce is one of each.
  double collective_seconds(double bytes, int ranks, double calls = 1) const;
  /// Returns what is left of a transfer that may run beside so much compute.
  double exposed_seconds(double transfer, double compute) const;

 private:
  double latency_seconds_;
  double bytes_per_second_;
  /// The share of a transfer that takes the processor itself, and so cannot be hidden.
  double busy_share_;
};

}  // namespace tugline
