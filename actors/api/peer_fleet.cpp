#include "actors/api/fleet.h"
#include "actors/api/graph_runner.h"
#include "actors/job/call_results.h"
#include "actors/job/job_client.h"
#include "runtime/base/error.h"

namespace tugline {
namespace {

/// Runs a call's preparation. If that fails, the request says so, and the others fail with it.
template <class Prepare>
pb::Request request_for(const std::string& carrier, const Prepare& prepare) {
  pb::Request request;
  request.set_carrier(carrier);
  try {
    prepare(request);
  } catch (const std::exception& error) {
    *request.mutable_failure() = to_failure(error);
  }
  return request;
}

/// What both kinds of caller do around the exchange with rank 0.
template <class Host>
class PeerFleet : public Fleet {
 public:
  void set_device(std::optional<int> gpu) override { choose_gpu(options_, gpu, has_called_); }

  Layouts init(const std::string& carrier,
               const std::function<pb::CarrierSpec()>& declare) override {
    pb::Request request =
        request_for(carrier, [&](pb::Request& made) { *made.mutable_init() = declare(); });
    has_called_ = true;
    return {{rank_, call(std::move(request), nullptr).first.layout()}};
  }

  BundlePtr run(const std::string& carrier, const std::function<Run()>& prepare) override {
    std::optional<Run> prepared;
    NamedTensors state;
    const pb::Request request = request_for(carrier, [&](pb::Request& made) {
      prepared.emplace(prepare());
      state = prepared->caller.state(rank_);
      made.mutable_run()->mutable_names()->Assign(prepared->fetches.begin(),
                                                  prepared->fetches.end());
    });
    if (request.has_failure()) return call(request, nullptr).second;
    BundlePtr values;
    with_shared_state(host(), prepared->caller, rank_, state,
                      [&] { values = call(request, prepared->feeds.at(rank_)).second; });
    return values;
  }

 protected:
  PeerFleet(int rank, JobOptions options) : rank_(rank), options_(std::move(options)) {}

  /// The first call joins the job.
  virtual Host& host() = 0;
  /// Throws a call result that is a failure.
  virtual std::pair<pb::CallResult, BundlePtr> call(pb::Request request, BundlePtr feeds) = 0;

  int rank_;
  JobOptions options_;
  bool has_called_ = false;
};

class Follower final : public PeerFleet<JobClient> {
 public:
  Follower(int rank, JobOptions options) : PeerFleet(rank, std::move(options)) {}
  Job* job() override { return nullptr; }

 private:
  JobClient& host() override {
    return client_ ? *client_ : client_.emplace(JoinOptions{.rank = rank_}, options_);
  }

  std::pair<pb::CallResult, BundlePtr> call(pb::Request request, BundlePtr feeds) override {
    auto result = host().call(std::move(request), std::move(feeds));
    if (result.first.has_failure()) throw Error(result.first.failure());
    return result;
  }

  std::optional<JobClient> client_;
};

class Leader final : public PeerFleet<Job> {
 public:
  explicit Leader(JobOptions options) : PeerFleet(0, std::move(options)) {}
  Job* job() override { return runner_ ? &runner_->job() : nullptr; }

 private:
  Job& host() override { return (runner_ ? *runner_ : runner_.emplace(options_)).job(); }

  std::pair<pb::CallResult, BundlePtr> call(pb::Request request, BundlePtr feeds) override {
    std::vector<pb::Request> requests = host().gather();
    requests.at(0) = std::move(request);
    CallResults results(requests.size());
    try {
      check_agreement(requests);
      requests[0].has_init() ? init_all(requests, results) : run_all(requests, feeds, results);
    } catch (const Error& error) {
      fail_callers(host(), error.failure());
      throw;
    } catch (...) {
      fail_callers(host(),
                   Error(pb::Failure::CANCELLED, "the call was interrupted on rank 0").failure());
      throw;
    }
    reply_to_callers(host(), results);
    host().throw_if_interrupted();
    return std::move(results[0]);
  }

  static void check_agreement(const std::vector<pb::Request>& requests) {
    std::ranges::for_each(requests, throw_if_failed);
    auto described = [](const pb::Request& request) {
      return cat(request.has_init() ? "init" : "run", "('", request.carrier(), "')");
    };
    for (const pb::Request& request : requests) {
      if (described(request) == described(requests[0])) continue;
      throw Error(pb::Failure::CONFIG, "rank 0 called ", described(requests[0]), " and rank ",
                  request.rank(), " called ", described(request));
    }
  }

  void init_all(const std::vector<pb::Request>& requests, CallResults& results) {
    std::vector<pb::CarrierSpec> specs(requests.size());
    std::ranges::transform(requests, specs.begin(), &pb::Request::init);
    auto graph = std::make_unique<LinkedGraph>(specs, options_.ranks);
    for (size_t rank = 0; rank < results.size(); ++rank)
      *results[rank].first.mutable_layout() = graph->layouts()[rank];
    runner_->add(requests[0].carrier(), std::move(graph));
  }

  void run_all(const std::vector<pb::Request>& requests, const BundlePtr& feeds,
               CallResults& results) {
    std::vector<std::vector<std::string>> fetches;
    fetches.reserve(requests.size());
    for (const pb::Request& request : requests)
      fetches.emplace_back(request.run().names().begin(), request.run().names().end());
    const std::vector<BundlePtr> values =
        runner_->run(requests[0].carrier(), fetches, {{0, feeds}});
    for (size_t rank = 0; rank < results.size(); ++rank) results[rank].second = values[rank];
    share_state(runner_->graph(requests[0].carrier()));
  }

  void share_state(const LinkedGraph& graph) {
    std::map<int, pb::StateNames> held;
    for (const auto& [name, ranks] : graph.shared_state()) held[ranks[0]].add_names(name);
    RankCommands fetches;
    for (const auto& [rank, names] : held)
      *fetches.emplace_back(RankCommand{rank, {}, nullptr}).command.mutable_fetch() = names;
    const std::vector<BundlePtr> values = host().execute(std::move(fetches));

    std::map<int, RankCommand> stores;
    for (const auto& [holder, names] : held) {
      for (int i = 0; i < names.names_size(); ++i) {
        for (const int rank : graph.shared_state().at(names.names(i))) {
          if (rank == holder) continue;
          RankCommand& store =
              stores.try_emplace(rank, RankCommand{rank, {}, make_bundle({})}).first->second;
          store.command.mutable_store()->add_names(names.names(i));
          store.bundle->tensors.push_back(values[holder]->tensors.at(i));
        }
      }
    }
    RankCommands commands;
    for (auto& [rank, store] : stores) commands.push_back(std::move(store));
    host().execute(std::move(commands));
  }

  std::optional<GraphRunner> runner_;
};

}  // namespace

std::unique_ptr<Fleet> make_peer_fleet(int rank, JobOptions options) {
  if (rank == 0) return std::make_unique<Leader>(std::move(options));
  return std::make_unique<Follower>(rank, std::move(options));
}

}  // namespace tugline
