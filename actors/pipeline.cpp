#include "actors/pipeline.h"

#include <limits>
#include <unordered_map>

#include "runtime/node/post.h"
#include "runtime/tensor/parcel.h"

namespace tugline {

namespace {

/// From the answers to orders that fetch, in the order of `names`.
std::vector<at::Tensor> in_order(const std::vector<std::string>& names, const Orders& orders,
                                 const std::vector<ParcelPtr>& parcels) {
  std::unordered_map<std::string, at::Tensor> by_name;
  for (const Order& order : orders) {
    const auto& asked = order.command.fetch().names();
    for (int i = 0; i < asked.size(); ++i) by_name[asked[i]] = parcels[order.rank]->tensors.at(i);
  }
  std::vector<at::Tensor> tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names) tensors.push_back(by_name.at(name));
  return tensors;
}

}  // namespace

Pipeline::Pipeline(pb::PipelineOptions options, JobOptions job_options)
    : planner_(std::move(options)),
      job_options_(std::move(job_options)),
      job_(std::make_unique<Job>(job_options_)) {}

Job& Pipeline::job() const {
  if (!job_) throw Error(pb::Failure::NODE, "the pipeline has no nodes any more");
  return *job_;
}

void Pipeline::resume(uint64_t steps_done, uint64_t seed) {
  steps_done_ = steps_done;
  planner_.set_seed(seed);
}

void Pipeline::restart(bool again) {
  job_.reset();
  planner_.forget_step();
  JobOptions options = job_options_;
  options.restarts = again;
  job_ = std::make_unique<Job>(std::move(options));
  for (const auto& [id, orders] : installs_) execute(orders);
}

void Pipeline::use_one_rank() {
  job_.reset();
  planner_.use_one_rank();
  installs_.clear();
  job_options_.ranks = 1;
  job_ = std::make_unique<Job>(job_options_);
  if (trace_path_) job_->begin_trace(*trace_path_);
}

void Pipeline::begin_trace(const std::string& path) {
  job().begin_trace(path);
  trace_path_ = path;
}

void Pipeline::end_trace() {
  trace_path_.reset();
  if (job_) job_->end_trace();
}

std::vector<ParcelPtr> Pipeline::execute(Orders orders) {
  std::vector<ParcelPtr> parcels = job().execute(std::move(orders));
  job().throw_if_interrupted();
  return parcels;
}

Planner::Planned Pipeline::add_program(pb::Program program) {
  Orders orders;
  Planner::Planned planned = planner_.add_program(std::move(program), orders);
  execute(orders);
  if (job_options_.restarts) installs_[planned.id] = std::move(orders);
  return planned;
}

void Pipeline::drop_program(int id) {
  installs_.erase(id);
  execute(planner_.drop_program(id));
}

void Pipeline::set_optimizer(pb::Optimizer optimizer) {
  planner_.set_optimizer(std::move(optimizer));
}

void Pipeline::store(const std::vector<std::string>& names, const std::vector<at::Tensor>& tensors,
                     bool shared) {
  execute(planner_.store(names, tensors, shared));
}

void Pipeline::load(const pb::Load& load) { execute(planner_.load(load)); }

std::vector<at::Tensor> Pipeline::fetch(const std::vector<std::string>& names, int replica) {
  const Orders orders = planner_.fetch(names, replica);
  return in_order(names, orders, execute(orders));
}

std::vector<ParcelPtr> Pipeline::ask_snapshot_keepers(const Orders& orders) {
  std::vector<std::future<Letter>> answers;
  pb::Addressee keeper;
  keeper.set_kind(pb::Addressee::SNAPSHOT_KEEPER);
  for (const Order& order : orders) {
    keeper.set_rank(order.rank);
    answers.push_back(job().post_office().ask(keeper, Letter::of(order.command)));
  }
  // All of them, since the state must not change while one still copies it.
  for (const std::future<Letter>& answer : answers) answer.wait();
  std::vector<ParcelPtr> parcels(job().nodes().size());
  for (size_t i = 0; i < orders.size(); ++i) parcels[orders[i].rank] = answers[i].get().parcel;
  return parcels;
}

void Pipeline::take_snapshot(const std::vector<std::string>& names) {
  Orders orders = planner_.fetch(names, 0);
  snapshot_ranks_.clear();
  for (Order& order : orders) {
    const pb::StateNames own = order.command.fetch();
    for (const std::string& name : own.names()) snapshot_ranks_[name] = order.rank;
    *order.command.mutable_store() = own;
  }
  try {
    ask_snapshot_keepers(orders);
  } catch (const Error& error) {
    if (error.failure().fatal()) job().throw_first_cause();
    throw;
  }
}

std::vector<at::Tensor> Pipeline::read_snapshot(const std::vector<std::string>& names) {
  Orders orders = job().to_all({});
  for (const std::string& name : names)
    orders[snapshot_ranks_.at(name)].command.mutable_fetch()->add_names(name);
  std::erase_if(orders, [](const Order& order) { return !order.command.has_fetch(); });
  return in_order(names, orders, ask_snapshot_keepers(orders));
}

StepResult Pipeline::run(const std::vector<Piece>& pieces, Orders orders) {
  try {
    return planner_.result(pieces, job().execute(std::move(orders)));
  } catch (const Error& error) {
    if (error.failure().kind() != pb::Failure::NOT_FINITE || error.failure().fatal()) throw;
    return {.loss = std::numeric_limits<double>::quiet_NaN(), .not_finite = error.what()};
  }
}

StepResult Pipeline::step(const std::vector<Piece>& pieces, const Batches& batches,
                          const at::Tensor& hyperparameters, StepKind kind) {
  try {
    execute(planner_.prepare_step(pieces));
  } catch (...) {
    planner_.forget_step();
    throw;
  }
  const auto attempt = [&](bool stops_at_nan) {
    Orders orders = planner_.step(pieces, batches, hyperparameters, steps_done_);
    for (Order& order : orders) {
      order.command.mutable_run()->set_is_dry(kind == StepKind::kDry);
      order.command.mutable_run()->set_stops_at_nan(stops_at_nan);
    }
    return run(pieces, std::move(orders));
  };
  StepResult result = attempt(false);
  if (kind == StepKind::kTrainAndExplain && !result.not_finite.empty()) result = attempt(true);
  if (kind >= StepKind::kTrain) ++steps_done_;
  job().throw_if_interrupted();
  return result;
}

}  // namespace tugline
