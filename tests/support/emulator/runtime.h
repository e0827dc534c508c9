// What the emulator's device.cuh calls. Kernels are compiled with a hook on every load and store;
// the code behind these functions is not.
#pragma once

#include <cstdint>

#include "cuda/runtime/gemm.h"
#include "cuda/runtime/launch.h"

namespace fastrnn::emulator {

// The line of a kernel that synchronises. Errors name it, and a test can have it left out.
struct Site {
  const char* file;
  int line;

  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

struct Invocation {
  void (*call)(const Invocation&);
  void (*kernel)();
  const void* params;
  int64_t params_bytes;
};

constexpr int64_t kWorkspaceBytes = 1024;  // For a GEMM.

DeviceLimits described_limits();
void note_buffer(const void* buffer, int64_t bytes);
bool can_cooperate();
int resident_teams(const Grid& group);
bool run(const Grid& grid, const Invocation& invocation);
void gemm(const Gemm& description, void* workspace);

int thread_index();
int block_index();
int block_size();
int grid_size();
void* shared_memory();
void fail_assertion();

void sync_block(Site site);
void sync_warp(Site site);
uint64_t shuffle(uint64_t value, int source_lane, Site site);

uint32_t atomic_add(void* address, uint32_t value);

void copy_async(void* shared, const void* global, bool valid);
void commit_copies();
void wait_for_copies(int pending, Site site);

void load_transposed(uint32_t* fragment, const void* row, Site site);
void mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, Site site);

void signal_counter(uint32_t* counter, Site site);
void wait_for_counter(const uint32_t* counter, uint32_t target, Site site);
void wait_for_last_launch(Site site);

void sync_cluster(Site site);
void open_mailbox(uint64_t* mailbox);
void close_mailbox(uint64_t* mailbox);
void expect_bytes(uint64_t* mailbox, int bytes, Site site);
void wait_for_mailbox(uint64_t* mailbox, int parity, Site site);
void send_async(int rank, void* target, const Words& words, uint64_t* mailbox);

}  // namespace fastrnn::emulator
