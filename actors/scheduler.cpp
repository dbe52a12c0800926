#include <unordered_map>

#include "actors/system/service_actor.h"
#include "runtime/serving/remote_requests.h"

namespace tugline {
namespace {

/// The end of rank 0's scheduler that the callers of other ranks talk to.
class SchedulerImpl final : public ServiceActor<SchedulerActor, RemoteRequests> {
 public:
  SchedulerImpl(caf::actor_config& config, std::shared_ptr<Scheduler> scheduler)
      : ServiceActor(config, "tugline-serve",
                     std::make_unique<RemoteRequests>(std::move(scheduler))) {}

  behavior_type make_behavior() override {
    return {
        [this](const pb::SubmitRequest& request, BundlePtr& inputs) -> ResultOf<pb::SubmitRequest> {
          try {
            service->submit(request, inputs, [self = SchedulerActor(this), id = request.id()] {
              caf::anon_send(self, ProgressAtom::value, id);
            });
          } catch (const std::exception& error) {
            return to_caf_error(error);
          }
          return await_progress(request.id());
        },
        [this](const pb::AwaitProgress& request, BundlePtr&) {
          return await_progress(request.id());
        },
        [this](const pb::CancelRequest& request, BundlePtr&) -> ResultOf<pb::CancelRequest> {
          service->cancel(request.id());
          report_progress(request.id());
          return {pb::Done(), BundlePtr()};
        },
        serve(&RemoteRequests::leave),
        [this](ProgressAtom, uint64_t id) { report_progress(id); },
    };
  }

  void on_exit() override {
    waiting_.clear();
    ServiceActor::on_exit();
  }

 private:
  using Promise = PromiseOf<pb::AwaitProgress>;

  Promise await_progress(uint64_t id) {
    Promise promise = waiting_[id] = make_response_promise<Promise>();
    report_progress(id);
    return promise;
  }

  void report_progress(uint64_t id) {
    const auto waiting = waiting_.find(id);
    if (waiting == waiting_.end()) return;
    try {
      std::optional<Progress> progress = service->take_progress(id);
      if (!progress) return;
      waiting->second.deliver(std::move(progress->message), std::move(progress->tensors));
    } catch (const std::exception& error) {
      waiting->second.deliver(to_caf_error(error));
    }
    waiting_.erase(waiting);
  }

  std::unordered_map<uint64_t, Promise> waiting_;
};

}  // namespace

SchedulerActor spawn_scheduler(caf::actor_system& system, std::shared_ptr<Scheduler> scheduler) {
  return spawn_detached<SchedulerImpl>(system, std::move(scheduler));
}

}  // namespace tugline
