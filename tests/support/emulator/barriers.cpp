// Barriers, and the order that they give to memory accesses.
#include <algorithm>

#include "machine.h"

namespace fastrnn::emulator {
namespace {

void merge(std::vector<uint32_t>& into, const std::vector<uint32_t>& other) {
  into.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) into[i] = std::max(into[i], other[i]);
}

void open(Barrier& barrier) {
  for (Thread* thread : barrier.waiting) {
    barrier.knowledge.acquire(*thread);
    if (thread != machine.current) wake(*thread);
  }
  barrier.waiting.clear();
}

}  // namespace

void arrive_and_wait(Barrier& barrier, int expected, Site site) {
  if (omitted(site)) return;
  if (!barrier.waiting.empty() && barrier.waiting[0]->site.line != site.line) {
    fail("divergent barrier: " + describe(site) + " meets " + describe(barrier.waiting[0]->site));
  }
  barrier.knowledge.add(Release::by(*machine.current));
  barrier.waiting.push_back(machine.current);
  if (std::ssize(barrier.waiting) == expected) {
    open(barrier);
  } else {
    suspend(site);
  }
}

Release Release::by(Thread& thread) { return {thread.known, thread.resident, thread.epoch++}; }

void Knowledge::add(const Release& release) {
  if (std::ranges::find(merged_, release.known) == merged_.end()) {
    merge(epochs_, *release.known);
    merged_.push_back(release.known);
  }
  epochs_[release.resident] = std::max(epochs_[release.resident], release.epoch);
  before_acquire_ = nullptr;
}

void Knowledge::acquire(Thread& thread) {
  if (thread.known != before_acquire_) {
    std::vector<uint32_t> merged = epochs_;
    merge(merged, *thread.known);
    if (!after_acquire_ || merged != *after_acquire_) {
      after_acquire_ = std::make_shared<std::vector<uint32_t>>(std::move(merged));
    }
    before_acquire_ = thread.known;
    merged_.clear();
  }
  thread.known = after_acquire_;
}

void sync_block(Site site) {
  Block& block = *machine.current->block;
  arrive_and_wait(block.barrier, block.running, site);
}

void sync_warp(Site site) { arrive_and_wait(machine.current->warp->barrier, kWarpSize, site); }

void signal_counter(uint32_t* counter, Site site) {
  if (omitted(site)) return;
  atomic_add(counter, 1);
  Barrier& barrier = machine.counters[counter];
  barrier.knowledge.add(Release::by(*machine.current));
  for (Thread* thread : barrier.waiting) wake(*thread);
  barrier.waiting.clear();
}

void wait_for_counter(const uint32_t* counter, uint32_t target, Site site) {
  if (omitted(site)) return;
  check_access(counter, 4, 4, Access::kAtomic, Space::kGlobal);
  Barrier& barrier = machine.counters[counter];
  while (static_cast<int32_t>(*counter - target) < 0) {
    barrier.waiting.push_back(machine.current);
    suspend(site);
  }
  barrier.knowledge.acquire(*machine.current);
}

void wait_for_last_launch(Site site) {
  if (!omitted(site)) machine.current->follows_last_launch = true;
}

// As on a GPU, a block's barrier does not wait for threads that have returned.
void leave_barriers() {
  Block& block = *machine.current->block;
  if (--block.running == std::ssize(block.barrier.waiting)) open(block.barrier);
  if (block.running == 0 && block.stores_in_flight) {
    fail("a block ended while asynchronous stores from it or to it were in flight");
  }
  if (block.running == 0 && !block.mailboxes.empty()) fail("a block ended with an open mailbox");
  if (!machine.current->follows_last_launch) fail("a race: a thread ended before the last launch");
}

}  // namespace fastrnn::emulator
