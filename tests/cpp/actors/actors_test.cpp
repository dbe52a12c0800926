// The service actors, stepped message by message. Nothing here sleeps.

#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

#include <deque>
#include <thread>

#include "runtime/ctr/worker_pass.h"
#include "runtime/serving/remote_requests.h"
#include "runtime/serving/scheduler.h"
#include "runtime/sparse/table_client.h"
#include "tests/cpp/actors/stepped_rank.h"

namespace tugline {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

at::Tensor longs(const std::vector<int64_t>& values) { return at::tensor(values, at::kLong); }
at::Tensor floats(const std::vector<float>& values) { return at::tensor(values, at::kFloat); }
at::Tensor rows_of_two(const std::vector<float>& values) { return floats(values).view({-1, 2}); }

std::vector<double> values_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.to(at::kDouble).reshape(-1).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

template <class Message>
std::vector<double> values_of(const Reply<Message>& reply, size_t index = 0) {
  return values_of(reply.tensors->tensors.at(index));
}

template <class Future>
bool is_ready(const Future& future) {
  return future.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

/// It throws, where `get` would hang.
template <class Future>
auto reply_in(Future&& future) {
  if (!is_ready(future)) throw std::logic_error("the reply has not come");
  return future.get();
}

template <class Future>
pb::Failure failure_in(Future&& future) {
  try {
    reply_in(future);
  } catch (const Error& error) {
    return error.failure();
  }
  throw std::logic_error("the request has succeeded");
}

template <class Request>
Request naming(const std::vector<std::string>& names) {
  Request request;
  request.mutable_state()->mutable_names()->Assign(names.begin(), names.end());
  return request;
}

/// Two ranks, with a wire between them that holds serialised envelopes until they are delivered.
class ActorTest : public testing::Test {
 protected:
  struct Sent {
    int rank;
    std::string envelope;
    BundlePtr tensors;
  };

  RpcRouter::Transmit transmit() {
    return [this](int rank, const pb::Envelope& envelope, BundlePtr tensors) {
      wire.push_back({rank, envelope.SerializeAsString(), std::move(tensors)});
      if (!is_rank_1_eager) return;
      deliver();
      if (rank == 1) rank_1.run();
    };
  }

  void deliver() {
    const Sent sent = std::move(wire.at(0));
    wire.pop_front();
    pb::Envelope envelope;
    ASSERT_TRUE(envelope.ParseFromString(sent.envelope));
    (sent.rank == 0 ? rank_0 : rank_1).rpc().receive(std::move(envelope), sent.tensors);
  }

  void run() {
    for (rank_0.run(), rank_1.run(); !wire.empty(); rank_0.run(), rank_1.run()) deliver();
  }

  /// These go from rank 0 to `actor`.
  template <class Request>
  ReplyFuture<Request> send(const Request& request, BundlePtr tensors = nullptr) {
    return rank_0.rpc().call(actor, request, std::move(tensors));
  }

  template <class Request>
  ReplyFuture<Request> send_and_run(const Request& request, BundlePtr tensors = nullptr) {
    ReplyFuture<Request> reply = send(request, std::move(tensors));
    run();
    return reply;
  }

  template <class Request>
  auto call(const Request& request, BundlePtr tensors = nullptr) {
    return reply_in(send_and_run(request, std::move(tensors)));
  }

  pb::ActorAddress actor;
  /// Rank 1 replies during the call, for clients that block.
  bool is_rank_1_eager = false;
  std::deque<Sent> wire;
  SteppedRank rank_0{0, transmit()};
  SteppedRank rank_1{1, transmit()};
};

pb::TableOptions sgd_table() {
  pb::TableOptions options;
  options.set_dim(2);
  options.set_lr(0.5);
  options.set_initial_range(1);
  return options;
}

class TableShardTest : public ActorTest {
 protected:
  void SetUp() override {
    actor = actor_address(pb::ActorAddress::TABLE_SHARD, 0);
    open();
  }

  void open() {
    pb::OpenTable request;
    *request.mutable_options() = sgd_table();
    request.set_name("ads");
    call(request);
  }

  static BundlePtr of_table(std::vector<at::Tensor> tensors) {
    return table_bundle("ads", std::move(tensors));
  }
  void put(int64_t key, const std::vector<float>& row) {
    call(pb::PutRows(), of_table({longs({key}), rows_of_two(row)}));
  }
  std::vector<double> pull(int64_t key, pb::PullRows::Unknown unknown = pb::PullRows::ZEROS) {
    pb::PullRows request;
    request.set_unknown(unknown);
    return values_of(call(request, of_table({longs({key})})));
  }
  Reply<pb::RowDump> dump(pb::DumpRows::Subject subject, int first, int count) {
    pb::DumpRows request;
    request.set_subject(subject);
    request.set_first(first);
    request.set_count(count);
    return call(request);
  }
  pb::TableSize size() { return call(pb::GetTableSize()).message; }
};

TEST_F(TableShardTest, HandlesOneRequestAStepInTheOrderOfSending) {
  put(7, {1, 2});
  auto before = send(pb::PullRows(), of_table({longs({7})}));
  auto pushed = send(pb::PushGradients(), of_table({longs({7}), rows_of_two({2, -2})}));
  auto after = send(pb::PullRows(), of_table({longs({7})}));
  EXPECT_FALSE(is_ready(before));
  rank_0.step();
  EXPECT_THAT(values_of(reply_in(before)), ElementsAre(1, 2));
  EXPECT_FALSE(is_ready(pushed));
  rank_0.step();
  reply_in(pushed);
  EXPECT_FALSE(is_ready(after));
  rank_0.step();
  EXPECT_THAT(values_of(reply_in(after)), ElementsAre(0, 3));
  EXPECT_FALSE(rank_0.step());
}

TEST_F(TableShardTest, AddsARowOnlyForAPullThatAsksForOne) {
  EXPECT_THAT(pull(7), ElementsAre(0, 0));
  const std::vector<double> preview = pull(7, pb::PullRows::PREVIEW);
  EXPECT_NE(preview[0], 0);
  EXPECT_EQ(size().rows(), 0);
  EXPECT_EQ(pull(7, pb::PullRows::NEW_ROW), preview);
  EXPECT_EQ(size().rows(), 1);
}

TEST_F(TableShardTest, DumpsInPagesAndKnowsWhatHasChangedSinceASave) {
  for (const int64_t key : {5, 6, 7}) put(key, {1, 2});
  const auto page = dump(pb::DumpRows::ALL, 0, 2);
  EXPECT_THAT(values_of(page), ElementsAre(5, 6));
  EXPECT_EQ(page.message.next(), 2);
  EXPECT_THAT(values_of(dump(pb::DumpRows::ALL, 2, 2)), ElementsAre(7));
  call(pb::MarkSaved());
  put(6, {3, 4});
  EXPECT_EQ(size().changed_rows(), 1);
  EXPECT_THAT(values_of(dump(pb::DumpRows::CHANGED, 0, 9), 1), ElementsAre(3, 4));
}

TEST_F(TableShardTest, EvictsTheRowsThatWentUnseenForADay) {
  put(5, {1, 2});
  EXPECT_EQ(call(pb::ShrinkTable()).message.rows(), 0);
  put(6, {1, 2});
  EXPECT_EQ(call(pb::ShrinkTable()).message.rows(), 1);
  EXPECT_THAT(values_of(dump(pb::DumpRows::ALL, 0, 9)), ElementsAre(6));
  EXPECT_EQ(size().shrinks(), 2);
}

TEST_F(TableShardTest, RefusesBadTensorsAndServesTheNextRequest) {
  put(7, {1, 2});
  EXPECT_THAT(failure_in(send_and_run(pb::PullRows())).message(), HasSubstr("expected"));
  EXPECT_THAT(
      failure_in(send_and_run(pb::PushGradients(), of_table({longs({7}), floats({1})}))).message(),
      HasSubstr("of sizes [1, 2]"));
  EXPECT_THAT(
      failure_in(send_and_run(pb::PullRows(), table_bundle("users", {longs({7})}))).message(),
      HasSubstr("rows of users reached a shard of ads"));
  EXPECT_THAT(pull(7), ElementsAre(1, 2));
}

TEST_F(TableShardTest, RefusesRequestsOnceItIsClosed) {
  call(pb::CloseTable());
  const pb::Failure failure = failure_in(send_and_run(pb::GetTableSize()));
  EXPECT_EQ(failure.kind(), pb::Failure::CONFIG);
  EXPECT_EQ(failure.message(), "the table is closed");
}

TEST_F(TableShardTest, HandsItsRowsToTheShardThatAdoptsThem) {
  put(7, {1, 2});
  rank_1.adopt_table_shards(rank_0);
  actor.set_rank(1);
  EXPECT_THAT(pull(7), ElementsAre(1, 2));
}

using RpcTest = TableShardTest;

TEST_F(RpcTest, ARemoteRequestAndItsReplyEachCrossTheWireOnce) {
  actor.set_rank(1);
  open();
  put(7, {1, 2});
  auto rows = send(pb::PullRows(), of_table({longs({7})}));
  EXPECT_FALSE(rank_1.step());
  deliver();
  EXPECT_THAT(wire, IsEmpty());
  rank_1.step();
  EXPECT_FALSE(is_ready(rows));
  deliver();
  EXPECT_THAT(values_of(reply_in(rows)), ElementsAre(1, 2));
  EXPECT_THAT(wire, IsEmpty());
}

TEST_F(RpcTest, ARequestOfAnotherActorIsAnErrorToItsSender) {
  for (const int rank : {0, 1}) {
    actor.set_rank(rank);
    const pb::Failure failure = failure_in(send_and_run(pb::RunPass()));
    EXPECT_EQ(failure.message(),
              cat("TABLE_SHARD 0 of rank ", rank, " does not know the request RunPass"));
    EXPECT_FALSE(failure.fatal());
  }
  actor.set_rank(0);
  EXPECT_EQ(size().rows(), 0);
}

TEST_F(RpcTest, ARequestThatNoActorKnowsIsAnErrorToItsSender) {
  // These bytes are an empty message in field 100.
  pb::RpcRequest request;
  ASSERT_TRUE(request.ParseFromString(std::string("\xa2\x06\x00", 3)));
  request.mutable_to()->set_rank(1);
  pb::RpcReply reply;
  rank_0.rpc().send(request, nullptr,
                    [&](pb::RpcReply given, const BundlePtr&) { reply = std::move(given); });
  run();
  EXPECT_THAT(reply.failure().message(), HasSubstr("does not know the request"));
}

TEST_F(RpcTest, ARequestToAnActorThatCannotExistIsAnErrorToItsSender) {
  actor = actor_address(static_cast<pb::ActorAddress::Kind>(99), 1);
  EXPECT_THAT(failure_in(send_and_run(pb::GetTableSize())).message(), HasSubstr("unknown kind"));
  actor.set_kind(pb::ActorAddress::SCHEDULER);
  EXPECT_THAT(failure_in(send_and_run(pb::LeaveServing())).message(), HasSubstr("no scheduler"));
}

TEST_F(RpcTest, AReplyOfTheWrongTypeIsAnErrorToItsReceiver) {
  actor.set_rank(1);
  auto size = send(pb::GetTableSize());
  pb::Envelope envelope;
  ASSERT_TRUE(envelope.ParseFromString(wire.at(0).envelope));
  const uint64_t id = envelope.request().id();
  envelope.mutable_reply()->set_id(id);
  envelope.mutable_reply()->mutable_done();
  rank_0.rpc().receive(envelope, nullptr);
  EXPECT_THAT(failure_in(size).message(), HasSubstr("not of its request's type"));
}

TEST_F(RpcTest, TheJobsFirstFailureCompletesEveryPendingRequest) {
  auto held =
      rank_0.rpc().call(actor_address(pb::ActorAddress::RENDEZVOUS_STORE, 0), pb::RendezvousGet());
  rank_0.run();
  auto queued = send(pb::GetTableSize());
  actor.set_rank(1);
  auto on_the_wire = send(pb::GetTableSize());
  rank_0.rpc().close(Error(pb::Failure::NODE, "rank 1 is gone").failure());
  rank_0.rpc().close(Error(pb::Failure::NODE, "a later cause").failure());
  for (const pb::Failure& failure :
       {failure_in(held), failure_in(queued), failure_in(on_the_wire)}) {
    EXPECT_EQ(failure.message(), "rank 1 is gone");
    EXPECT_TRUE(failure.fatal());
  }
  EXPECT_THAT([&] { send(pb::GetTableSize()); },
              testing::ThrowsMessage<Error>(HasSubstr("rank 1 is gone")));
  // Replies that come too late are dropped.
  EXPECT_NO_THROW(run());
}

TEST(RpcRouterTest, CompletesEachRequestOnceWhileThreadsSendAndOneCloses) {
  constexpr int kThreads = 3;
  constexpr int kRequests = 300;
  // Every other request is never answered.
  RpcRouter rpc(
      [](pb::RpcRequest& request, const BundlePtr&, const RpcRouter::OnReply& on_reply) {
        if (request.id() % 2 == 0) on_reply({}, nullptr);
      },
      nullptr);
  std::vector<std::atomic<int>> completions(size_t{kThreads} * kRequests);
  {
    std::vector<std::jthread> threads(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (int i = 0; i < kRequests; ++i) {
          std::atomic<int>& count = completions[thread * kRequests + i];
          if (thread == 0 && i == kRequests / 2) rpc.close({});
          try {
            rpc.send({}, nullptr, [&count](const pb::RpcReply&, const BundlePtr&) { ++count; });
          } catch (const Error&) {
            ++count;
          }
        }
      });
    }
  }
  EXPECT_EQ(std::ranges::count_if(completions, [](const auto& count) { return count != 1; }), 0);
}

class RendezvousStoreTest : public ActorTest {
 protected:
  void SetUp() override { actor = actor_address(pb::ActorAddress::RENDEZVOUS_STORE, 0); }

  ReplyFuture<pb::RendezvousGet> get(SteppedRank& from, const std::string& key) {
    pb::RendezvousGet request;
    request.set_key(key);
    auto reply = from.rpc().call(actor, request);
    run();
    return reply;
  }

  void set(const std::string& key, const std::string& value) {
    pb::RendezvousSet request;
    request.set_key(key);
    request.set_value(value);
    call(request);
  }
};

TEST_F(RendezvousStoreTest, RepliesToEachReaderWhenItsKeyIsSet) {
  auto other = get(rank_1, "other");
  auto local = get(rank_0, "id");
  auto remote = get(rank_1, "id");
  EXPECT_FALSE(is_ready(local) || is_ready(remote));
  set("id", "\xff binary");
  EXPECT_EQ(reply_in(local).message.value(), "\xff binary");
  EXPECT_EQ(reply_in(remote).message.value(), "\xff binary");
  EXPECT_EQ(reply_in(get(rank_1, "id")).message.value(), "\xff binary");
  EXPECT_FALSE(is_ready(other));
  set("other", "");
  EXPECT_EQ(reply_in(other).message.value(), "");
}

class SnapshotStoreTest : public ActorTest {
 protected:
  void SetUp() override {
    actor = actor_address(pb::ActorAddress::SNAPSHOT_STORE, 0);
    rank_0.read_state = [this](const pb::StateNames&) { return make_bundle({weight}); };
  }

  at::Tensor weight = floats({1, 2});
};

TEST_F(SnapshotStoreTest, HoldsReadsBackUntilTheCarrierHasGivenItTheState) {
  auto taken = send(naming<pb::TakeSnapshot>({"w"}));
  auto read = send(naming<pb::ReadSnapshot>({"w"}));
  rank_0.step();
  EXPECT_FALSE(is_ready(taken) || is_ready(read));
  run();
  reply_in(taken);
  EXPECT_THAT(values_of(reply_in(read)), ElementsAre(1, 2));
}

TEST_F(SnapshotStoreTest, KeepsACopyAndReusesItsMemory) {
  call(naming<pb::TakeSnapshot>({"w"}));
  weight.add_(10);
  const auto first = call(naming<pb::ReadSnapshot>({"w"}));
  EXPECT_THAT(values_of(first), ElementsAre(1, 2));
  call(naming<pb::TakeSnapshot>({"w"}));
  const auto second = call(naming<pb::ReadSnapshot>({"w"}));
  EXPECT_THAT(values_of(second), ElementsAre(11, 12));
  EXPECT_TRUE(second.tensors->tensors[0].is_alias_of(first.tensors->tensors[0]));
}

TEST_F(SnapshotStoreTest, PassesOnTheCarriersFailure) {
  rank_0.read_state = [](const pb::StateNames&) -> BundlePtr {
    throw Error(pb::Failure::NODE, "the GPU is lost");
  };
  EXPECT_EQ(failure_in(send_and_run(naming<pb::TakeSnapshot>({"w"}))).message(), "the GPU is lost");
  EXPECT_THAT(failure_in(send_and_run(naming<pb::ReadSnapshot>({"w"}))).message(),
              HasSubstr("the snapshot lacks 'w'"));
}

/// Its output is the pooled row. The gradient of that, and of each of `parameters`, is its value.
pb::DenseModel decaying_model(const std::vector<std::string>& parameters) {
  pb::DenseModel model;
  pb::Program& program = *model.mutable_train();
  auto add_state = [&](const std::string& name, const std::vector<int64_t>& sizes) {
    const int index = program.variables_size();
    for (const bool is_gradient : {false, true}) {
      pb::Variable& variable = *program.add_variables();
      variable.set_name(is_gradient ? name + "@GRAD" : name);
      variable.set_kind(is_gradient ? pb::Variable::GRADIENT : pb::Variable::STATE);
      variable.set_dtype("float32");
      variable.set_storage(program.variables_size() - 1);
      if (is_gradient) variable.set_parameter(index);
      variable.mutable_sizes()->Assign(sizes.begin(), sizes.end());
      for (const int64_t size : sizes) variable.add_strides(size == 2 ? 1 : 2);
    }
    pb::Op& op = *program.add_ops();
    op.set_type("aten::add_.Tensor");
    op.set_role(pb::BACKWARD);
    op.add_arguments()->set_variable(index + 1);
    op.add_arguments()->set_variable(index);
    op.add_arguments()->set_integer(1);
    op.add_results();
    op.add_writes(index + 1);
  };
  add_state("@pooled", {1, 1, 2});
  for (const std::string& name : parameters) add_state(name, {2});
  program.add_fetches(0);
  *model.mutable_predict() = program;
  model.mutable_predict()->clear_ops();
  model.add_outputs("pooled");
  model.mutable_optimizer()->add_groups()->mutable_names()->Assign(parameters.begin(),
                                                                   parameters.end());
  return model;
}

/// Plain SGD at the rate 0.5.
at::Tensor sgd_hyperparameters() {
  return floats({0.5, 0, 0, 0, 0, 0, 0}).to(at::kDouble).view({1, 7});
}

using DenseShardTest = ActorTest;

TEST_F(DenseShardTest, AppliesEachPushToItsOwnParametersAndRepliesWithThem) {
  actor = actor_address(pb::ActorAddress::DENSE_SHARD, 1);
  EXPECT_THAT(failure_in(send_and_run(pb::PushDenseGradients())).message(), HasSubstr("not open"));
  pb::OpenDenseShard open;
  *open.mutable_model() = decaying_model({"first", "second"});
  open.set_index(1);
  open.set_shards(2);
  call(open);
  call(naming<pb::StoreState>({"second", "@hyperparameters"}),
       make_bundle({floats({1, 2}), sgd_hyperparameters()}));
  auto one = send(pb::PushDenseGradients(), make_bundle({floats({2, 2})}));
  auto other = send(pb::PushDenseGradients(), make_bundle({floats({2, -2})}));
  run();
  EXPECT_THAT(values_of(reply_in(one)), ElementsAre(0, 1));
  EXPECT_THAT(values_of(reply_in(other)), ElementsAre(-1, 2));
  const auto state = call(naming<pb::FetchState>({"second", "first"}));
  EXPECT_THAT(values_of(state), ElementsAre(-1, 2));
  EXPECT_FALSE(state.tensors->tensors.at(1).defined());
}

/// A worker on rank 0, whose table is on rank 1 and has the row (2, 4) for the key 7.
class WorkerTest : public ActorTest {
 protected:
  void SetUp() override {
    is_rank_1_eager = true;
    actor = actor_address(pb::ActorAddress::WORKER, 0);
    table.emplace(TableClient::open(rank_0.rpc(), sgd_table(), {1}));
    table->put_rows(longs({7}), rows_of_two({2, 4}));
  }

  void open() {
    pb::OpenWorker request;
    request.mutable_options()->add_worker_ranks(0);
    request.mutable_options()->set_batch_size(1);
    request.mutable_options()->set_slots(1);
    *request.mutable_table() = table->spec();
    *request.mutable_model() = decaying_model({"w"});
    EXPECT_FALSE(call(request).message.has_gpu());
    call(naming<pb::StoreState>({"w", "@hyperparameters"}),
         make_bundle({floats({8, 16}), sgd_hyperparameters()}));
  }

  /// Two steps, each with one example that has the key 7.
  static BundlePtr two_steps() {
    WorkerPass pass;
    pass.keys.push_back(7);
    pass.slots.push_back(0);
    for (int step = 0; step < 2; ++step) {
      pass.steps.append(std::array<int64_t, 6>{1, 1, 1, 0, 1, 1});
      pass.served.push_back(0);
      pass.positions.push_back(0);
      pass.labels.push_back(1);
      pass.weights.push_back(1);
    }
    return to_bundle(std::move(pass));
  }

  std::vector<double> row() { return values_of(table->pull(longs({7}), pb::PullRows::ZEROS)); }

  std::optional<TableClient> table;
};

TEST_F(WorkerTest, TrainsOnAPassAndWritesItsRowsBack) {
  open();
  pb::RunPass request;
  request.set_trains(true);
  EXPECT_THAT(values_of(call(request, two_steps())), ElementsAre(2, 4, 1, 2));
  EXPECT_THAT(row(), ElementsAre(0.5, 1));
  EXPECT_THAT(values_of(call(naming<pb::FetchState>({"w"}))), ElementsAre(2, 4));
}

TEST_F(WorkerTest, PredictsWithoutChangingTheTable) {
  open();
  EXPECT_THAT(values_of(call(pb::RunPass(), two_steps())), ElementsAre(2, 4, 2, 4));
  EXPECT_THAT(row(), ElementsAre(2, 4));
}

TEST_F(WorkerTest, RefusesAPassBeforeItIsOpenOrWithoutData) {
  EXPECT_THAT(failure_in(send_and_run(pb::RunPass(), two_steps())).message(),
              HasSubstr("no program"));
  open();
  EXPECT_THAT(failure_in(send_and_run(pb::RunPass())).message(), HasSubstr("without its tensors"));
}

TEST_F(WorkerTest, PassesOnItsTablesFailure) {
  open();
  table->close();
  EXPECT_EQ(failure_in(send_and_run(pb::RunPass(), two_steps())).message(), "the table is closed");
}

TEST_F(WorkerTest, AnInterruptOvertakesThePassInItsMailbox) {
  open();
  auto pass = send(pb::RunPass(), two_steps());
  reply_in(send(pb::Interrupt()));
  rank_0.step();
  EXPECT_EQ(failure_in(pass).kind(), pb::Failure::CANCELLED);
}

// test_ctr_gpu.py has the uploads that succeed.
TEST_F(WorkerTest, ItsPrefetcherRefusesAnUploadWithoutData) {
  actor.set_kind(pb::ActorAddress::PREFETCHER);
  EXPECT_THAT(failure_in(send_and_run(pb::PrefetchPass())).message(),
              HasSubstr("without its tensors"));
}

/// Rank 1's caller, and a scheduler with one place. The test plays the graph.
class SchedulerTest : public ActorTest {
 protected:
  void SetUp() override {
    pb::ExportedModel model;
    model.add_inputs()->set_name("x");
    model.mutable_inputs(0)->set_dtype("int64");
    model.mutable_inputs(0)->add_sizes()->set_fixed(1);
    model.add_outputs()->set_name("y");
    model.add_variants();
    model.add_decoders()->set_is_paged(true);
    scheduler = std::make_shared<Scheduler>(model, BatchLimits{.kv_blocks = 1}, 2,
                                            [this](int) { ++admitted; });
    scheduler->start();
    rank_0.set_scheduler(scheduler);
  }

  std::unique_ptr<RequestHandle> submit(pb::ServingRequest request, BundlePtr inputs = nullptr) {
    request.set_number(++requests);
    auto handle = queue.submit(request, std::move(inputs));
    run();
    return handle;
  }

  std::unique_ptr<RequestHandle> forward(const std::string& input) {
    pb::ServingRequest request;
    request.set_run(true);
    const BundlePtr inputs = make_bundle({longs({5})});
    inputs->metas.emplace_back().set_name(input);
    return submit(request, inputs);
  }

  std::unique_ptr<RequestHandle> generate(int new_tokens) {
    pb::ServingRequest request;
    request.mutable_generate()->add_prompt(1);
    request.mutable_generate()->set_max_new_tokens(new_tokens);
    return submit(request);
  }

  void finish_iteration(int64_t result) {
    Batch done = batch ? *batch : scheduler->next_batch(0, std::nullopt).value();
    done.header.mutable_members(0)->set_token(result);
    done.tensors = {longs({result})};
    batch = scheduler->next_batch(0, done);
    run();
  }

  static std::optional<Progress> progress_of(RequestHandle& handle) { return handle.wait_for({}); }

  /// Has the handle ask for more, and expects no traffic once the request has arrived.
  void expect_to_wait(RequestHandle& handle) {
    EXPECT_FALSE(progress_of(handle));
    run();
    EXPECT_FALSE(progress_of(handle));
    EXPECT_THAT(wire, IsEmpty());
  }

  std::shared_ptr<Scheduler> scheduler;
  RemoteRequestQueue queue{rank_1.rpc(), 1, 2};
  std::optional<Batch> batch;
  int admitted = 0;
  int requests = 0;
};

TEST_F(SchedulerTest, RepliesWhenAForwardPassIsDoneWithoutBeingAskedAgain) {
  const auto handle = forward("x");
  EXPECT_TRUE(progress_of(*handle).value().message.is_accepted());
  expect_to_wait(*handle);
  finish_iteration(25);
  const Progress done = progress_of(*handle).value();
  EXPECT_TRUE(done.message.is_done());
  EXPECT_THAT(values_of(done), ElementsAre(25));
}

TEST_F(SchedulerTest, StreamsEachTokenOnceAndInOrder) {
  const auto handle = generate(3);
  EXPECT_THAT(progress_of(*handle).value().message.tokens(), IsEmpty());
  expect_to_wait(*handle);
  for (const int token : {10, 11, 12}) finish_iteration(token);
  EXPECT_THAT(progress_of(*handle).value().message.tokens(), ElementsAre(10));
  EXPECT_FALSE(progress_of(*handle));
  run();
  const Progress rest = progress_of(*handle).value();
  EXPECT_THAT(rest.message.tokens(), ElementsAre(11, 12));
  EXPECT_TRUE(rest.message.is_done());
}

TEST_F(SchedulerTest, AcceptsAQueuedRequestWhenACancelledOneFreesItsPlace) {
  auto first = generate(9);
  const auto second = generate(9);
  progress_of(*first);
  expect_to_wait(*first);
  expect_to_wait(*second);
  first.reset();
  run();
  EXPECT_TRUE(progress_of(*second).value().message.is_accepted());
  EXPECT_EQ(admitted, 1);
}

TEST_F(SchedulerTest, RefusesInputsThatDoNotFit) {
  const auto handle = forward("z");
  EXPECT_THAT([&] { progress_of(*handle); },
              testing::ThrowsMessage<Error>(HasSubstr("there is no input 'z'")));
  EXPECT_EQ(admitted, 0);
}

TEST_F(SchedulerTest, FailsAWaitingRequestWhenTheGraphEnds) {
  const auto handle = generate(9);
  progress_of(*handle);
  expect_to_wait(*handle);
  scheduler->end(Error(pb::Failure::NODE, "rank 2 is gone").failure());
  run();
  EXPECT_THAT([&] { progress_of(*handle); },
              testing::ThrowsMessage<Error>(HasSubstr("rank 2 is gone")));
}

TEST_F(SchedulerTest, CountsTheCallerThatLeaves) {
  queue.leave();
  deliver();
  EXPECT_FALSE(scheduler->await_other_callers({}));
  rank_0.step();
  EXPECT_TRUE(scheduler->await_other_callers({}));
}

}  // namespace
}  // namespace tugline
