#pragma once

#include <vector>

#include "runtime/compiler/cost/cost.h"

namespace tugline {

/// An amount of which one part is the same for any micro-batch, and the other follows its rows.
struct RowScaled {
  double fixed = 0;
  double per_rows = 0;

  /// `scale` is the ratio of the rows to those that were captured.
  double at(double scale) const { return fixed + per_rows * scale; }
};

/// The time and memory of one micro-batch's program, in a form that holds for any number of rows.
/// So one capture serves to compare all layouts.
struct StepProfile {
  StepProfile(const pb::Program& program, Processor processor);

  struct Op {
    int position = 0;
    bool is_forward = false;
    double serial = 0;
    RowScaled arithmetic = {};
    RowScaled memory = {};
    /// The bytes that it reduce-scatters or all-gathers among the tensor-parallel ranks.
    RowScaled collective = {};
  };
  /// A temporary's storage. `first` and `last` index `ops`.
  struct Buffer {
    RowScaled bytes;
    int first = -1;
    int last = -1;
  };
  /// A parameter or a module's buffer.
  struct State {
    const pb::Variable* variable = nullptr;
    /// It is null if the state is not trained.
    const pb::Variable* gradient = nullptr;
    int first_position = 0;
    int last_position = 0;
    /// The size of its 16-bit copy, if autocast makes one.
    int64_t cast_bytes = 0;
  };

  std::vector<Op> ops;
  std::vector<Buffer> buffers;
  /// These point into the program, which must outlive the profile.
  std::vector<State> state;
  /// By position, the bytes of the activations that would cross a cut before it.
  std::vector<RowScaled> crossings;
};

}  // namespace tugline
