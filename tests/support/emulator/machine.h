// The emulated device: the blocks that are resident together, and their warps and threads.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"
#include "runtime.h"

namespace fastrnn::emulator {

// Odd multiples of a cache line apart, so that the tops of the stacks do not evict each other.
constexpr size_t kStackBytes = 64 * 1024 + 320;

// A vector clock: for each resident thread, the last of its epochs known to be over. Threads that
// know the same share one.
using Clock = std::shared_ptr<const std::vector<uint32_t>>;

struct Thread;

// All that a thread has done, or has known of, at one moment.
struct Release {
  Clock known;
  int resident;
  uint32_t epoch;

  static Release by(Thread& thread);
};

// What threads have released to a barrier, and others acquire from it.
class Knowledge {
 public:
  void add(const Release& release);
  void acquire(Thread& thread);

 private:
  std::vector<uint32_t> epochs_;
  std::vector<Clock> merged_;  // Lately, so that threads which know the same cost little.
  Clock before_acquire_, after_acquire_;
};

struct Barrier {
  std::vector<Thread*> waiting;
  Knowledge knowledge;
};

struct Mailbox {
  Barrier barrier;
  int phase = 0;
  int64_t bytes = 0;  // Expected, less landed.
  bool expecting = false, last_phase_seen = true;
};

struct Block {
  int index;
  int running;  // Threads that have not returned.
  std::vector<Packet<char, 16>> shared;
  Barrier barrier;
  std::map<int64_t, Mailbox> mailboxes;  // By offset in shared memory.
  int stores_in_flight = 0;              // From it or to it.

  char* memory() { return reinterpret_cast<char*>(shared.data()); }
};

struct Warp {
  Thread* lanes;
  uint32_t ready = 0;  // A bit for each lane that can run.
  uint64_t priority;
  int arrived = 0;  // At a warp-wide instruction, each with its `operands`.
  Site site;
  void* operands[kWarpSize];
  Barrier barrier;
};

struct Copy {
  char* target;
  Packet<char, 16> bytes;
  int group;
};

struct Thread {
  Fiber fiber;
  char* stack;
  Block* block;
  Warp* warp;
  int index;     // In its block.
  int resident;  // Among the resident threads.
  bool returned = false;
  bool follows_last_launch;  // Whether all of the launch before is known to be over.
  Site site;                 // Where it last waited.
  uint32_t epoch = 1;
  Clock known;
  std::deque<Copy> copies;
  int committed_groups = 0;

  int lane() const { return index % kWarpSize; }
};

// A `send_async` that has not landed.
struct Store {
  Block *from, *to;
  char* target;
  Words words;
  Mailbox* mailbox;
  Release release;
};

// The fields of `GpuSpec` in __init__.py.
struct GpuSpec {
  DeviceLimits limits;
  int cluster_multiprocessors;
  bool cooperative, refuses_cooperation;
};

struct Extent {
  uintptr_t begin, end;

  bool holds(uintptr_t address, size_t bytes) const {
    return address >= begin && address + bytes <= end;
  }
};

struct Machine {
  int64_t launches = 0, gemms = 0;  // Since the process began.

  // Set for each call from Python.
  GpuSpec spec;
  std::vector<Extent> tensors;
  uint64_t seed;
  std::mt19937_64 random;
  int omitted_site;

  // Set for each launch. Threads are numbered through the call, so that the race detector can
  // tell an earlier launch from an earlier block of this one.
  Grid grid{};
  Invocation invocation;
  uint32_t first_of_last_launch, first_of_launch, first_resident;
  bool assertion_failed;
  std::string error;

  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  Barrier cluster_barrier;
  std::map<const void*, Barrier> counters;
  std::vector<Store> stores;
  Thread* current = nullptr;  // Null while the host runs.
};

extern Machine machine;

// scheduler.cpp
void suspend(Site site);  // Until another thread wakes this one.
void wake(Thread& thread);
[[noreturn]] void fail(const std::string& message);  // Ends the launch, from a thread.
std::string describe(Site site);
std::string describe(const Thread& thread);

// session.cpp
bool omitted(Site site);

// barriers.cpp
void arrive_and_wait(Barrier& barrier, int expected, Site site);
void leave_barriers();  // The current thread has returned.

// clusters.cpp
void land_a_store();

// memory.cpp
enum class Access { kRead, kWrite, kAtomic };
enum class Space { kAny, kShared, kGlobal };
void check_access(const void* pointer, size_t bytes, size_t alignment, Access access, Space space);
void record_access(const void* pointer, size_t bytes, Access access);  // For races alone.
void forget_accesses(const void* pointer, size_t bytes);
void forget_all_accesses();

}  // namespace fastrnn::emulator
