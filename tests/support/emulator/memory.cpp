// Checks every load and store of a kernel for bounds, alignment and data races.
//
// Kernels are compiled with -fsanitize=thread and linked without its runtime: the hooks that the
// compiler calls are defined here. A race is two accesses to one byte, at least one a write and not
// both atomic, that no chain of barriers orders, whichever of them the schedule ran first.
#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>
#include <unordered_map>

#include "machine.h"

extern "C" char __ehdr_start, _end;  // This library's image, from the linker.

namespace fastrnn::emulator {
namespace {

struct Record {
  uint32_t thread;  // Numbered through the call, from 1.
  uint32_t epoch : 29, bytes : 2, atomic : 1;
};

// The history of two bytes. Of the reads, one that no later read has been ordered after is kept
// beside the latest.
struct History {
  Record write, reads[2];
};

constexpr uintptr_t kPageBytes = 4096;
using Page = std::array<History, kPageBytes / 2>;

std::unordered_map<uintptr_t, Page> pages;
std::array<std::pair<uintptr_t, Page*>, 1024> recent_pages;
const void* caller;  // The kernel's instruction, when a hook is running.

History& history_of(uintptr_t address) {
  const uintptr_t number = address / kPageBytes;
  auto& recent = recent_pages[number % recent_pages.size()];
  if (recent.first != number) recent = {number, &pages[number]};
  return (*recent.second)[address % kPageBytes / 2];
}

Extent extent_of(const void* begin, size_t bytes) {
  return {reinterpret_cast<uintptr_t>(begin), reinterpret_cast<uintptr_t>(begin) + bytes};
}

Extent shared_extent(Block& block) { return extent_of(block.memory(), machine.grid.shared_bytes); }

[[noreturn]] void refuse(const std::string& fault, uintptr_t address, size_t bytes, Access access) {
  std::ostringstream message;
  message << fault << (access == Access::kRead ? " read of " : " write of ") << bytes << " bytes";
  const auto distance = [&](const Extent& extent) {
    return address < extent.begin ? extent.begin - address
                                  : address - std::min(address, extent.end - 1);
  };
  Extent nearest = shared_extent(*machine.current->block);
  for (Block& block : machine.blocks) {
    if (shared_extent(block).holds(address, bytes)) nearest = shared_extent(block);
  }
  const uintptr_t shared = nearest.begin;
  for (const Extent& tensor : machine.tensors) {
    if (distance(tensor) < distance(nearest)) nearest = tensor;
  }
  message << " at offset " << static_cast<int64_t>(address - nearest.begin) << " of "
          << (nearest.begin == shared ? "shared memory" : "a tensor") << " of "
          << nearest.end - nearest.begin << " bytes";
  if (caller)
    message << " [0x" << std::hex << static_cast<const char*>(caller) - &__ehdr_start - 1 << "]";
  fail(message.str());
}

inline bool ordered_before(Record earlier, const Thread& thread) {
  if (earlier.thread < machine.first_of_launch) {
    return thread.follows_last_launch || earlier.thread < machine.first_of_last_launch;
  }
  if (earlier.thread < machine.first_resident) return false;
  const int other = earlier.thread - machine.first_resident;
  return other == thread.resident || earlier.epoch <= (*thread.known)[other];
}

[[noreturn]] void report_race(Record earlier, uintptr_t address, size_t bytes, Access access) {
  const std::string other =
      earlier.thread < machine.first_resident
          ? "another block"
          : describe(machine.threads[earlier.thread - machine.first_resident]);
  refuse("data race with " + other + ":", address, bytes, access);
}

void record(uintptr_t address, size_t bytes, Access access) {
  const Thread& thread = *machine.current;
  const Record now{machine.first_resident + thread.resident, thread.epoch,
                   bytes == 1 ? 1u << address % 2 : 3u, access == Access::kAtomic};
  const auto check = [&](Record earlier) {
    if (!(earlier.bytes & now.bytes) || (earlier.atomic && now.atomic)) return;
    if (!ordered_before(earlier, thread)) report_race(earlier, address, bytes, access);
  };
  for (uintptr_t at = address; at < address + bytes; at += 2) {
    History& history = history_of(at);
    check(history.write);
    if (access == Access::kRead) {
      history.reads[!ordered_before(history.reads[0], thread)] = now;
    } else {
      check(history.reads[0]);
      check(history.reads[1]);
      history.write = now;
    }
  }
}

bool in_tensor(uintptr_t address, size_t bytes) {
  return std::ranges::any_of(machine.tensors,
                             [&](const Extent& tensor) { return tensor.holds(address, bytes); });
}

inline void hook(const void* pointer, size_t bytes, size_t alignment, Access access,
                 const void* instruction) {
  const Thread* thread = machine.current;
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  if (!thread || address - reinterpret_cast<uintptr_t>(thread->stack) < kStackBytes) return;
  const Invocation& invocation = machine.invocation;
  if (access == Access::kRead &&
      (extent_of(invocation.params, invocation.params_bytes).holds(address, bytes) ||
       extent_of(&__ehdr_start, &_end - &__ehdr_start).holds(address, bytes))) {
    return;
  }
  caller = instruction;
  check_access(pointer, bytes, alignment, access, Space::kAny);
  caller = nullptr;
}

}  // namespace

void check_access(const void* pointer, size_t bytes, size_t alignment, Access access, Space space) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  const Extent shared = shared_extent(*machine.current->block);
  if (!(space != Space::kGlobal && shared.holds(address, bytes)) &&
      !(space != Space::kShared && in_tensor(address, bytes))) {
    refuse("out-of-bounds", address, bytes, access);
  }
  if (address & (alignment - 1)) refuse("misaligned", address, bytes, access);
  record(address, bytes, access);
}

void note_buffer(const void* buffer, int64_t bytes) {
  const Extent extent = extent_of(buffer, bytes);
  std::erase_if(machine.tensors,
                [&](const Extent& whole) { return whole.holds(extent.begin, bytes); });
  machine.tensors.push_back(extent);
}

void record_access(const void* pointer, size_t bytes, Access access) {
  record(reinterpret_cast<uintptr_t>(pointer), bytes, access);
}

void forget_accesses(const void* pointer, size_t bytes) {
  const Extent extent = extent_of(pointer, bytes);
  for (uintptr_t at = extent.begin; at < extent.end; at += 2) history_of(at) = {};
}

void forget_all_accesses() {
  pages.clear();
  recent_pages = {};
  caller = nullptr;
}

uint32_t atomic_add(void* address, uint32_t value) {
  check_access(address, 4, 4, Access::kAtomic, Space::kAny);
  uint32_t& target = *static_cast<uint32_t*>(address);
  const uint32_t old = target;
  target += value;
  return old;
}

// A copy may land at any time until it is waited for: the target turns to NaN at once, and the
// data arrives as late as it can.
void copy_async(void* shared, const void* global, bool valid) {
  Thread& thread = *machine.current;
  Copy copy{static_cast<char*>(shared), {}, thread.committed_groups};
  if (valid) {
    check_access(global, 16, 16, Access::kRead, Space::kGlobal);
    memcpy(&copy.bytes, global, 16);
  }
  check_access(shared, 16, 16, Access::kWrite, Space::kShared);
  memset(shared, 0xff, 16);
  thread.copies.push_back(copy);
}

void commit_copies() { ++machine.current->committed_groups; }

void wait_for_copies(int pending, Site site) {
  if (omitted(site)) return;
  Thread& thread = *machine.current;
  while (!thread.copies.empty() && thread.copies[0].group < thread.committed_groups - pending) {
    const Copy& copy = thread.copies[0];
    check_access(copy.target, 16, 16, Access::kWrite, Space::kShared);
    memcpy(copy.target, &copy.bytes, 16);
    thread.copies.pop_front();
  }
}

#define FASTRNN_HOOKS(name, access)                               \
  void __tsan_##name##_range(void* pointer, size_t bytes) {       \
    hook(pointer, bytes, 1, access, __builtin_return_address(0)); \
  }                                                               \
  FASTRNN_HOOK(name, access, 1)                                   \
  FASTRNN_HOOK(name, access, 2)                                   \
  FASTRNN_HOOK(name, access, 4) FASTRNN_HOOK(name, access, 8) FASTRNN_HOOK(name, access, 16)
#define FASTRNN_HOOK(name, access, bytes)                             \
  void __tsan_##name##bytes(void* pointer) {                          \
    hook(pointer, bytes, bytes, access, __builtin_return_address(0)); \
  }

extern "C" {
FASTRNN_HOOKS(read, Access::kRead)
FASTRNN_HOOKS(write, Access::kWrite)

// The launchers' host code is instrumented too, and needs these to link.
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
char __tsan_atomic8_load(const volatile char* flag, int) { return *flag; }
}

}  // namespace fastrnn::emulator
