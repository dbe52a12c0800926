#include "actors/api/dist_model_config.h"

#include <map>
#include <set>

#include "runtime/base/error.h"
#include "runtime/device/gpu_library.h"
#include "runtime/transport/address.h"

namespace tugline {
namespace {

// The limit is low because each rank has a link to every other.
constexpr int kMaxServingRanks = 256;
constexpr int kMaxCalls = 65536;

template <class... Parts>
void require(bool holds, const Parts&... problem) {
  if (!holds) throw Error(pb::Failure::CONFIG, problem...);
}

void check_range(const char* field, int value, int min, int max) {
  require(value >= min && value <= max, field, " must be from ", min, " to ", max, ", not ", value);
}

void check_numbers(const DistModelConfig& config) {
  check_range("pp_degree", config.pp_degree, 1, kMaxServingRanks);
  check_range("mp_degree", config.mp_degree, 1, kMaxServingRanks);
  const int ranks = config.layout().ranks();
  check_range("pp_degree times mp_degree", ranks, 1, kMaxServingRanks);
  require(config.nranks.value_or(ranks) == ranks, "nranks is ", config.nranks.value_or(0),
          ", and must be pp_degree times mp_degree, which is ", ranks);
  check_range("local_rank", config.local_rank.value_or(0), 0, ranks - 1);
  check_range("max_in_flight", config.max_in_flight, 1, kMaxCalls);
  check_range("max_queue", config.max_queue, 0, kMaxCalls);
  check_range("kv_cache_mb", config.kv_cache_mb, 0, INT32_MAX);
  check_range("max_batch_tokens", config.max_batch_tokens, 0, INT32_MAX);
  check_range("mp_ring_id", config.mp_ring_id, -1, INT32_MAX);
  check_range("pp_upstream_ring_id", config.pp_upstream_ring_id, -1, INT32_MAX);
  check_range("pp_downstream_ring_id", config.pp_downstream_ring_id, -1, INT32_MAX);
}

void check_place(const DistModelConfig& config) {
  require(config.place == "CPU" || config.place == "GPU", "place must be 'CPU' or 'GPU', not '",
          config.place, "'");
  if (config.place == "GPU") return static_cast<void>(require_gpu(config.device_id));
  require(config.device_id == 0, "device_id is ", config.device_id,
          ", which names a GPU, and place is 'CPU'");
}

int rank_among_endpoints(const DistModelConfig& config) {
  const std::vector<std::string>& endpoints = config.trainer_endpoints;
  require(std::ssize(endpoints) == config.layout().ranks(), "trainer_endpoints has ",
          endpoints.size(), " entries, and pp_degree times mp_degree is ", config.layout().ranks());
  for (const std::string& endpoint : endpoints) {
    try {
      Address::parse(endpoint);
    } catch (const Error& error) {
      throw Error(pb::Failure::CONFIG, "trainer_endpoints: ", error.what());
    }
    require(std::ranges::count(endpoints, endpoint) == 1, "trainer_endpoints has ", endpoint,
            " twice");
  }
  if (config.current_endpoint.empty()) {
    require(config.local_rank || endpoints.size() == 1,
            "with trainer_endpoints, set current_endpoint or local_rank to say which rank this is");
    return config.local_rank.value_or(0);
  }
  const auto rank = std::ranges::find(endpoints, config.current_endpoint) - endpoints.begin();
  require(rank < std::ssize(endpoints), "current_endpoint ", config.current_endpoint,
          " is not among trainer_endpoints");
  require(config.local_rank.value_or(rank) == rank, "local_rank is ", config.local_rank.value_or(0),
          ", and current_endpoint is that of rank ", rank);
  return static_cast<int>(rank);
}

}  // namespace

DistModelConfig completed(DistModelConfig config) {
  require(config.program_desc || !config.model_dir.empty(),
          "there is no model: set model_dir, or program_desc and scope");
  require(!config.program_desc || config.scope,
          "program_desc needs a scope with its weights, as from new_scope()");
  if (config.program_desc) config.model_dir.clear();
  if (!config.program_desc) config.model_dir = absolute(config.model_dir);
  check_place(config);
  check_numbers(config);
  config.job.ranks = config.layout().ranks();
  if (config.place == "GPU") config.job.gpu = config.device_id;
  config.job.group_size = config.mp_degree;
  if (config.trainer_endpoints.empty()) {
    require(config.local_rank.value_or(0) == 0 && config.current_endpoint.empty(),
            "local_rank and current_endpoint need trainer_endpoints; without those, this is rank 0 "
            "and starts the others");
    config.local_rank = 0;
    return config;
  }
  require(config.job.address.empty(), "give either trainer_endpoints or a cluster, not both");
  config.local_rank = rank_among_endpoints(config);
  config.job.address = config.trainer_endpoints[0];
  config.job.ranks_are_callers = true;
  return config;
}

BatchLimits limits_of(const DistModelConfig& config, const pb::ServingEstimate& estimate,
                      int64_t host_bytes) {
  // More tokens would hold up the decode steps for longer, and be no faster.
  const int default_tokens = config.place == "GPU" ? 2048 : 256;
  BatchLimits limits{
      .max_running = config.max_in_flight,
      .max_waiting = config.max_queue,
      .stages = config.pp_degree,
      .max_batch_tokens = config.max_batch_tokens > 0 ? config.max_batch_tokens : default_tokens,
      .fills_cache = config.kv_cache_mb > 0};
  const int64_t memory = config.gpu_bytes > 0 ? config.gpu_bytes : host_bytes;
  int64_t weights = 0;
  for (const auto& stage : estimate.stages()) weights = std::max(weights, stage.weight_bytes());
  limits.size_cache(estimate, config.kv_cache_mb > 0 ? int64_t{config.kv_cache_mb} << 20
                                                     : std::max(memory - weights, memory / 8) / 2);
  return limits;
}

pb::ServingRankConfig rank_config_of(const DistModelConfig& config) {
  pb::ServingRankConfig own;
  own.set_pp_degree(config.pp_degree);
  own.set_mp_degree(config.mp_degree);
  own.set_mp_ring_id(config.mp_ring_id);
  own.set_pp_upstream_ring_id(config.pp_upstream_ring_id);
  own.set_pp_downstream_ring_id(config.pp_downstream_ring_id);
  own.set_folder(config.model_dir);
  return own;
}

std::vector<int> agree_on_rings(const std::vector<pb::ServingRankConfig>& ranks) {
  const int stages = ranks[0].pp_degree();
  const int mp_degree = ranks[0].mp_degree();
  std::vector<int> rings(stages, -1);
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const pb::ServingRankConfig& own = ranks[rank];
    require(own.pp_degree() == stages && own.mp_degree() == mp_degree,
            "pp_degree and mp_degree are ", stages, " and ", mp_degree, " on rank 0, and ",
            own.pp_degree(), " and ", own.mp_degree(), " on rank ", rank);
    require(own.folder().empty() == ranks[0].folder().empty(), "of rank 0 and rank ", rank,
            ", one has a model_dir and the other a program_desc");
    const int stage = rank / mp_degree;
    std::map<int, const char*> uses;
    auto use = [&](bool exists, int id, const char* field) {
      if (!exists || id < 0) return;
      const auto [other, is_new] = uses.try_emplace(id, field);
      require(is_new, "rank ", rank, " has ", id, " for both ", other->second, " and ", field);
    };
    use(mp_degree > 1, own.mp_ring_id(), "mp_ring_id");
    use(stage > 0, own.pp_upstream_ring_id(), "pp_upstream_ring_id");
    use(stage < stages - 1, own.pp_downstream_ring_id(), "pp_downstream_ring_id");
    auto differ = [](int one, int other) { return one >= 0 && other >= 0 && one != other; };
    require(!differ(rings[stage], own.mp_ring_id()), "rank ", rank, " has the mp_ring_id ",
            own.mp_ring_id(), ", and another rank of its stage ", rings[stage]);
    rings[stage] = std::max(rings[stage], own.mp_ring_id());
    const int upstream = stage > 0 ? ranks[rank - mp_degree].pp_downstream_ring_id() : -1;
    require(!differ(upstream, own.pp_upstream_ring_id()), "rank ", rank,
            " has the pp_upstream_ring_id ", own.pp_upstream_ring_id(), ", and rank ",
            rank - mp_degree, " the pp_downstream_ring_id ", upstream);
  }
  for (int stage = 0; stage < stages; ++stage)
    rings[stage] = rings[stage] < 0 ? stage : rings[stage];
  return rings;
}

}  // namespace tugline
