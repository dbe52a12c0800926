#pragma once

#include <memory>

#include "actors/site.h"
#include "python/bindings/module.h"

namespace tugline {

/// `_core.Site`. Calls in progress keep the site alive, so it may be closed at any time.
class SiteHandle {
 public:
  explicit SiteHandle(JobOptions options) : site_(std::make_shared<Site>(std::move(options))) {}

  /// Call it without the GIL. Throws a CONFIG error once it is closed.
  std::shared_ptr<Site> site() const {
    if (!home_.is_current())
      throw Error(pb::Failure::CONFIG, "a forked process cannot use its parent's job");
    const std::scoped_lock lock(mutex_);
    if (!site_) throw Error(pb::Failure::CONFIG, "it is closed");
    return site_;
  }

  /// Runs `work(post)` with the GIL released.
  template <class Work>
  auto with_post(const Work& work) const {
    return without_gil([&] {
      const std::shared_ptr<Site> open = site();
      return open->attempt([&] { return work(open->post()); });
    });
  }

  /// In a forked child, from its copy of the parent's handle.
  void adopt_table_shards(const SiteHandle& inherited) const {
    // Not the other's lock, which a thread that is gone may hold.
    TUGLINE_CHECK(inherited.site_ != nullptr, "the parent's site is closed");
    site()->adopt_table_shards(*inherited.site_);
  }

  void close() {
    if (!home_.is_current()) return;
    std::shared_ptr<Site> last;
    const std::scoped_lock lock(mutex_);
    last.swap(site_);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Site> site_;
  HomeProcess home_;
};

void bind_table(py::module_& module);

}  // namespace tugline
