// Runs a launch: checks it against the described device, then runs its blocks in a seeded order.
//
// A thread runs until it waits. The seed also picks how the next warp is chosen: an even seed draws
// warps at random, and an odd one ranks blocks and warps, so that one runs as far ahead as it can.
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>

#include "machine.h"

namespace fastrnn::emulator {

Machine machine;

namespace {

constexpr int kMaxResidentThreads = 1 << 16;  // What `resident_teams` allows on 256 SMs.

Fiber host;
std::vector<Warp*> ready_warps;
Warp* running_warp;
bool lanes_descend;

char* stack_of(int resident) {
  static void* const stacks =
      mmap(nullptr, kMaxResidentThreads * kStackBytes, PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) throw std::bad_alloc();
  return static_cast<char*>(stacks) + resident * kStackBytes;
}

// Asynchronous stores land in any order: now and then under an even seed, and under an odd one
// only when no thread can run.
void land_stores() {
  while (!machine.stores.empty() &&
         (ready_warps.empty() || (machine.seed % 2 == 0 && machine.random() % 32 != 0))) {
    land_a_store();
  }
}

Warp* choose_warp() {
  running_warp = nullptr;
  land_stores();
  if (ready_warps.empty()) return nullptr;
  const auto lower = [](Warp* a, Warp* b) { return a->priority < b->priority; };
  const auto chosen = machine.seed % 2
                          ? std::max_element(ready_warps.begin(), ready_warps.end(), lower)
                          : ready_warps.begin() + machine.random() % ready_warps.size();
  Warp* warp = *chosen;
  *chosen = ready_warps.back();
  ready_warps.pop_back();
  lanes_descend = machine.random() % 2;
  return warp;
}

// Hands over to the next thread that can run, or to the host when there is none.
void switch_from(Fiber& fiber) {
  if (!running_warp || !running_warp->ready) running_warp = choose_warp();
  machine.current = nullptr;
  if (running_warp) {
    const uint32_t ready = running_warp->ready;
    const int lane = lanes_descend ? std::bit_width(ready) - 1 : std::countr_zero(ready);
    running_warp->ready &= ~(1u << lane);
    machine.current = running_warp->lanes + lane;
  }
  Fiber& next = machine.current ? machine.current->fiber : host;
  if (&next != &fiber) fiber.switch_to(next);
}

void thread_main() {
  const Invocation invocation = machine.invocation;
  invocation.call(invocation);
  machine.current->returned = true;
  leave_barriers();
  switch_from(machine.current->fiber);
}

void make_resident(int first_block, int count) {
  const Grid& grid = machine.grid;
  const int warps_per_block = (grid.threads + kWarpSize - 1) / kWarpSize;
  machine.first_resident += machine.threads.size();
  machine.blocks.assign(count, {});
  machine.warps.assign(count * warps_per_block, {});
  machine.threads.clear();
  machine.threads.resize(count * grid.threads);
  machine.cluster_barrier = {};
  machine.counters.clear();
  machine.stores.clear();
  ready_warps.clear();
  running_warp = nullptr;
  const Clock nothing = std::make_shared<std::vector<uint32_t>>(machine.threads.size());
  for (int b = 0; b < count; ++b) {
    Block& block = machine.blocks[b];
    block.index = first_block + b;
    block.running = grid.threads;
    block.shared.resize(grid.shared_bytes / 16 + 1);
    memset(block.memory(), 0xff, grid.shared_bytes);  // NaN in every floating-point format.
    forget_accesses(block.memory(), grid.shared_bytes);
    const uint64_t block_priority = machine.random() << 32;
    for (int index = 0; index < grid.threads; ++index) {
      Thread& thread = machine.threads[b * grid.threads + index];
      thread.block = &block;
      thread.warp = &machine.warps[b * warps_per_block + index / kWarpSize];
      thread.index = index;
      thread.resident = b * grid.threads + index;
      thread.known = nothing;
      thread.follows_last_launch = !grid.overlaps;
      thread.stack = stack_of(thread.resident);
      thread.fiber.start(thread.stack, kStackBytes, thread_main);
      if (thread.lane() == 0) {
        thread.warp->lanes = &thread;
        thread.warp->priority = block_priority | machine.random() >> 32;
      }
      wake(thread);
    }
  }
}

void report_deadlock() {
  std::map<std::string, int> waiting;
  for (const Thread& thread : machine.threads) {
    if (!thread.returned) ++waiting[describe(thread.site)];
  }
  if (waiting.empty()) return;
  machine.error = "deadlock:";
  for (const auto& [site, count] : waiting) {
    machine.error += " ";
    machine.error += std::to_string(count) + " threads wait at " + site + ";";
  }
}

void check_limits(const Grid& grid) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) throw std::runtime_error(std::string("launch refused: ") + what);
  };
  require(grid.blocks > 0 && grid.blocks <= INT32_MAX, "too many blocks");
  require(grid.threads > 0 && grid.threads <= 1024, "a block has 1 to 1,024 threads");
  require(grid.shared_bytes <= machine.spec.limits.shared_bytes, "too much shared memory");
  require(!grid.cooperative || (can_cooperate() && !grid.cluster), "no cooperative launch here");
  require(!grid.overlaps || !(grid.cluster || grid.cooperative), "only plain launches overlap");
  if (!grid.cluster) return;
  require(grid.cluster <= kLargestCluster && resident_teams(grid) > 0,
          "no cluster of this size here");
  require(grid.blocks % grid.cluster == 0, "a grid holds whole clusters");
}

}  // namespace

bool run(const Grid& grid, const Invocation& invocation) {
  if (grid.blocks == 0) return true;
  check_limits(grid);
  if (grid.cooperative && (machine.spec.refuses_cooperation || resident_teams(grid) == 0)) {
    return false;
  }
  ++machine.launches;
  machine.grid = grid;
  machine.invocation = invocation;
  machine.first_of_last_launch = machine.first_of_launch;
  machine.first_of_launch = machine.first_resident + machine.threads.size();
  machine.assertion_failed = false;
  machine.error.clear();

  // No blocks are resident together but those that CUDA promises will be.
  const int together = grid.cooperative ? grid.blocks : std::max(grid.cluster, 1);
  std::vector<int> order(grid.blocks / together);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), machine.random);
  for (const int group : order) {
    make_resident(group * together, together);
    switch_from(host);
    if (machine.error.empty()) report_deadlock();
    if (!machine.error.empty()) throw std::runtime_error(machine.error);
  }
  require_in_bounds(!machine.assertion_failed);
  return true;
}

void suspend(Site site) {
  machine.current->site = site;
  switch_from(machine.current->fiber);
}

void wake(Thread& thread) {
  Warp* warp = thread.warp;
  if (!warp->ready && warp != running_warp) ready_warps.push_back(warp);
  warp->ready |= 1u << thread.lane();
}

void fail(const std::string& message) {
  Thread& thread = *machine.current;
  machine.error = message + ", in " + describe(thread);
  machine.current = nullptr;
  thread.fiber.switch_to(host);
  __builtin_unreachable();
}

std::string describe(Site site) {
  const char* slash = strrchr(site.file, '/');
  return std::string(slash ? slash + 1 : site.file) + ":" + std::to_string(site.line);
}

std::string describe(const Thread& thread) {
  return "thread " + std::to_string(thread.index) + " of block " +
         std::to_string(thread.block->index);
}

int thread_index() { return machine.current->index; }
int block_index() { return machine.current->block->index; }
int block_size() { return machine.grid.threads; }
int grid_size() { return machine.grid.blocks; }
void* shared_memory() { return machine.current->block->memory(); }

// The kernel runs on, as other threads would on a GPU, so a bad access that follows is caught too.
void fail_assertion() { machine.assertion_failed = true; }

}  // namespace fastrnn::emulator
