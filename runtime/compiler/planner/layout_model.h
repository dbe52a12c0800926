#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "messages/pipeline.pb.h"
#include "runtime/compiler/planner/forecast.h"

namespace tugline {

/// Forecasts a captured program under any layout. It optimises and profiles the program once for
/// each degree of tensor parallelism that it is asked about.
class LayoutModel {
 public:
  LayoutModel(pb::Program program, pb::PipelineOptions options, const pb::Optimizer& optimizer);

  /// Returns nothing if no weight of the program can be sharded among so many ranks.
  std::optional<Forecast> forecast(const LayoutTrial& trial);

 private:
  struct Profiled {
    Profiled(pb::Program optimized, Processor processor)
        : program(std::move(optimized)), profile(program, processor) {}

    pb::Program program;
    StepProfile profile;
  };

  std::unique_ptr<Profiled> profile_for(int tensor_parallel) const;

  pb::Program program_;
  pb::PipelineOptions options_;
  /// By the parameter's name.
  std::map<std::string, double> moments_;
  /// By degree. An entry is null if that is impossible.
  std::map<int, std::unique_ptr<Profiled>> profiles_;
};

}  // namespace tugline
