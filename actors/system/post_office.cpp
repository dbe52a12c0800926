#include "actors/system/post_office.h"

#include <pthread.h>

namespace tugline {
namespace {

std::unique_ptr<Resident> make_resident(pb::Addressee::Kind kind, Post& post) {
  switch (kind) {
    case pb::Addressee::TABLE_SHARD:
      return make_table_shard(post);
    case pb::Addressee::DEVICE_WORKER:
      return make_device_worker(post);
    case pb::Addressee::DENSE_TABLE:
      return make_dense_table();
    case pb::Addressee::NOTICE_BOARD:
      return make_notice_board();
    default:
      throw Error(pb::Failure::INTERNAL, "a letter is for an unknown kind of actor");
  }
}

ResidentActor::behavior_type resident_actor(ResidentActor::pointer /*self*/, PostOffice* office,
                                            Resident* resident) {
  pthread_setname_np(pthread_self(), "tugline-actor");
  return {[=](int32_t sender, pb::Letter& request, BundlePtr& bundle) {
    pb::Letter answer;
    answer.set_number(request.number());
    Letter contents;
    try {
      contents = resident->serve({std::move(*request.mutable_body()), std::move(bundle)});
    } catch (const std::exception& error) {
      *answer.mutable_failure() = to_failure(error);
    }
    answer.set_body(std::move(contents.body));
    answer.set_recurs(contents.recurs);
    office->send(sender, answer, std::move(contents.bundle));
  }};
}

}  // namespace

void PostOffice::open(MessageBus bus, CollectiveTransport transport) {
  const std::scoped_lock lock(mutex_);
  if (!ending_) bus_ = std::move(bus);
  transport_ = std::move(transport);
}

void PostOffice::employ(pb::Addressee::Kind kind, ResidentMaker make) {
  const std::scoped_lock lock(mutex_);
  makers_[kind] = std::move(make);
}

void PostOffice::adopt(pb::Addressee::Kind kind, PostOffice& inherited) {
  // Not the other's lock, which a thread that is gone may hold.
  const std::scoped_lock lock(mutex_);
  for (auto& [key, home] : inherited.homes_) {
    if (key.first == kind && home.resident) homes_[key].resident = std::move(home.resident);
  }
}

CollectiveTransport PostOffice::take_transport() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(transport_, {});
}

void PostOffice::send(int rank, const pb::Letter& letter, BundlePtr bundle) {
  pb::Envelope envelope;
  envelope.set_letter(letter.SerializeAsString());
  envelope.mutable_attachment()->set_one_off(!letter.recurs());
  const std::scoped_lock lock(mutex_);
  if (bus_) caf::anon_send(bus_, int32_t{rank}, std::move(envelope), std::move(bundle));
}

std::future<Letter> PostOffice::ask(const pb::Addressee& to, Letter request) {
  pb::Letter letter;
  *letter.mutable_to() = to;
  letter.set_body(std::move(request.body));
  letter.set_recurs(request.recurs);
  std::unique_lock lock(mutex_);
  if (ending_) throw Error(*ending_);
  letter.set_number(++last_number_);
  std::future<Letter> answer = awaited_[last_number_].get_future();
  lock.unlock();
  send(to.rank(), letter, std::move(request.bundle));
  return answer;
}

void PostOffice::deliver(int sender, const pb::Letter& letter, BundlePtr bundle) {
  const std::scoped_lock lock(mutex_);
  if (ending_) return;
  if (letter.has_to()) {
    Home& home = homes_[{letter.to().kind(), letter.to().id()}];
    if (!home.resident) {
      const auto maker = makers_.find(letter.to().kind());
      home.resident =
          maker != makers_.end() ? maker->second() : make_resident(letter.to().kind(), *this);
    }
    if (!home.actor)
      home.actor = system_.actors().spawn<caf::detached>(resident_actor, this, home.resident.get());
    return caf::anon_send(home.actor, int32_t{sender}, letter, std::move(bundle));
  }
  std::promise<Letter> promise = std::move(awaited_.at(letter.number()));
  awaited_.erase(letter.number());
  letter.has_failure() ? promise.set_exception(std::make_exception_ptr(Error(letter.failure())))
                       : promise.set_value({letter.body(), std::move(bundle)});
}

void PostOffice::close(pb::Failure cause) {
  const std::scoped_lock lock(mutex_);
  if (ending_) return;
  cause.set_fatal(true);
  ending_ = std::move(cause);
  stopping_ = true;
  bus_ = nullptr;
  for (auto& [number, promise] : std::exchange(awaited_, {})) {
    promise.set_exception(std::make_exception_ptr(Error(*ending_)));
  }
}

void PostOffice::dismiss_residents() {
  close(Error(pb::Failure::NODE, "the job has ended").failure());
  // Nothing else touches them once it is closed.
  for (const auto& [key, home] : homes_) home.resident->interrupt();
  for (const auto& [key, home] : homes_) {
    if (home.actor) system_.stop(home.actor.address());
  }
  homes_.clear();
}

}  // namespace tugline
