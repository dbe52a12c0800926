#include "actors/api/fleet.h"
#include "actors/api/graph_runner.h"
#include "runtime/graphs/declared_graph.h"

namespace tugline {
namespace {

// A write through `.data` or NumPy does not bump the version, so small tensors are always sent.
constexpr int64_t kAlwaysSentElements = 4096;

class LocalFleet final : public Fleet {
 public:
  explicit LocalFleet(JobOptions options) : options_(std::move(options)) {}

  void set_device(std::optional<int> gpu) override { choose_gpu(options_, gpu, job() != nullptr); }

  Layouts init(const std::string& carrier,
               const std::function<pb::CarrierSpec()>& declare) override {
    const std::vector specs{declare()};
    JobOptions options = options_;
    if (options.ranks == 0) options.ranks = ranks_named_by(specs[0]);
    auto graph = std::make_unique<LinkedGraph>(specs, options.ranks);
    Layouts layouts;
    for (int rank = 0; rank < options.ranks; ++rank) layouts[rank] = graph->layouts()[rank];
    if (!runner_) runner_.emplace(options);
    options_ = std::move(options);
    runner_->add(carrier, std::move(graph));
    return layouts;
  }

  BundlePtr run(const std::string& carrier, const std::function<Run()>& prepare) override {
    const Run call = prepare();
    const NamedTensors own_state = call.caller.state(0);
    Copies current = send_state(call.caller);
    BundlePtr values;
    with_shared_state(*job(), call.caller, 0, own_state,
                      [&] { values = runner_->run(carrier, {call.fetches}, call.feeds).at(0); });
    fetch_state(call.caller, runner_->graph(carrier), current);
    copies_ = std::move(current);
    job()->throw_if_interrupted();
    return values;
  }

  Job* job() override { return runner_ ? &runner_->job() : nullptr; }

 private:
  /// A tensor of the root scope, as it was when another rank had the same value.
  struct Copy {
    at::Tensor tensor;
    int64_t version;
  };
  /// By rank and name.
  using Copies = std::map<std::pair<int, std::string>, Copy>;

  Copies send_state(const Caller& caller) {
    // If anything fails from here on, all is sent again.
    const Copies before = std::exchange(copies_, {});
    Copies current;
    RankCommands commands;
    for (int rank = 1; rank < options_.ranks; ++rank) {
      RankCommand store{rank, {}, make_bundle({})};
      for (const auto& [name, tensor] : caller.state(rank)) {
        current[{rank, name}] = {tensor, tensor._version()};
        const auto copy = before.find({rank, name});
        if (copy != before.end() && copy->second.tensor.is_same(tensor) &&
            copy->second.version == tensor._version() && tensor.numel() > kAlwaysSentElements) {
          continue;
        }
        store.command.mutable_store()->add_names(name);
        store.bundle->tensors.push_back(tensor);
      }
      if (store.command.has_store()) commands.push_back(std::move(store));
    }
    job()->execute(std::move(commands));
    job()->throw_if_interrupted();
    return current;
  }

  void fetch_state(const Caller& caller, const LinkedGraph& graph, Copies& current) {
    RankCommands commands;
    for (int rank = 1; rank < options_.ranks; ++rank) {
      const auto& changed = graph.layouts()[rank].changed();
      if (changed.empty()) continue;
      *commands.emplace_back(RankCommand{rank, {}, nullptr})
           .command.mutable_fetch()
           ->mutable_names() = changed;
    }
    const std::vector<BundlePtr> bundles = job()->execute(commands);
    for (const RankCommand& each : commands) {
      caller.write_back(each.rank, each.command.fetch(), *bundles[each.rank]);
      const NamedTensors state = caller.state(each.rank);
      for (const std::string& name : each.command.fetch().names()) {
        current[{each.rank, name}] = {state.at(name), state.at(name)._version()};
      }
    }
  }

  JobOptions options_;
  std::optional<GraphRunner> runner_;
  Copies copies_;
};

}  // namespace

std::unique_ptr<Fleet> make_local_fleet(JobOptions options) {
  return std::make_unique<LocalFleet>(std::move(options));
}

}  // namespace tugline
