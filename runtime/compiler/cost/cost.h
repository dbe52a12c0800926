#pragma once

#include <cstdint>

#include "runtime/ir/ops.h"

/// Estimates from sizes alone, never from timing, so that a plan is repeatable.
namespace tugline {

/// The constants are those of one core of a current x86-64 server, or of an H100.
enum class Processor : uint8_t { kCpu, kGpu };

/// The parts of an op's time on one core or GPU.
struct OpTime {
  /// No thread can take a share of this.
  double serial = 0;
  double arithmetic = 0;
  double memory = 0;

  double total(Processor processor) const;
};

OpTime op_time(const pb::Op& op, const Variables& variables, Processor processor);
double op_seconds(const pb::Op& op, const Variables& variables, Processor processor);
double ops_seconds(const Ops& ops, const Variables& variables, Processor processor);

/// Returns 1 for a reduce-scatter or an all-gather among tensor-parallel ranks, 2 for an
/// all-reduce, and 0 for other ops.
int collective_passes(const pb::Op& op);

/// Returns the time that a step spends on updating a parameter of `bytes`.
double update_seconds(int64_t bytes, Processor processor);

/// Returns the time that each side of a cut spends on `bytes` that cross it.
double crossing_seconds(int64_t bytes, Processor processor);

}  // namespace tugline
