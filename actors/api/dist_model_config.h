#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actors/job/job.h"
#include "messages/serving.pb.h"
#include "runtime/program/program.h"
#include "runtime/serving/batch_limits.h"
#include "runtime/serving/graph.h"

namespace tugline {

/// docs/serving.md explains each field. What is unset, or -1, is derived.
struct DistModelConfig {
  std::filesystem::path model_dir = {};
  std::optional<Program> program_desc = {};
  std::shared_ptr<Scope> scope = {};
  std::string place = "CPU";
  int device_id = 0;
  std::vector<std::string> trainer_endpoints = {};
  std::string current_endpoint = {};
  std::optional<int> nranks = {};
  std::optional<int> local_rank = {};
  int mp_degree = 1;
  int pp_degree = 1;
  int mp_ring_id = -1;
  int pp_upstream_ring_id = -1;
  int pp_downstream_ring_id = -1;
  bool enable_timer = false;
  int max_in_flight = 16;
  int max_queue = 64;
  /// 0 is derived, for both.
  int kv_cache_mb = 0;
  int max_batch_tokens = 0;
  /// The memory of a rank's GPU, from which `kv_cache_mb` is derived. With 0, the host's counts.
  int64_t gpu_bytes = 0;
  /// For the operators that libtorch lacks, since an exported model names no libraries.
  pb::Extensions extensions = {};
  /// Its ranks, and with endpoints its address, are derived.
  JobOptions job = {};

  ServingLayout layout() const { return {pp_degree, mp_degree, place == "GPU"}; }
};

/// Fills in `local_rank` and `job`. Throws a CONFIG error if fields conflict.
DistModelConfig completed(DistModelConfig config);

/// `host_bytes` is the least memory that a rank has of its host.
BatchLimits limits_of(const DistModelConfig& config, const pb::ServingEstimate& estimate,
                      int64_t host_bytes);

/// Returns the fields on which the ranks must agree.
pb::ServingRankConfig rank_config_of(const DistModelConfig& config);

/// Throws a CONFIG error unless they fit together. Returns each stage's ring id.
std::vector<int> agree_on_rings(const std::vector<pb::ServingRankConfig>& ranks);

}  // namespace tugline
