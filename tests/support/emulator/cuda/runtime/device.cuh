// csrc/cuda/runtime/device.cuh for the host, where every CUDA thread is a fiber. That file says
// what each name means.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>

#include "common/dtype.h"
#include "cuda/runtime/launch.h"
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define FASTRNN_DEVICE inline

namespace fastrnn {

using emulator::Site;
using std::max;
using std::min;

inline DeviceLimits device_limits(int) { return emulator::described_limits(); }

template <class Params>
int compiled_architecture(void (*)(Params)) {
  return emulator::described_limits().capability;
}

inline void require_gemm() {}
inline int64_t gemm_workspace_bytes(int) { return emulator::kWorkspaceBytes; }
inline void gemm(const Stream& stream, const Gemm& description) {
  emulator::gemm(description, stream.workspace);
}

using emulator::note_buffer;

inline bool blocks_can_cooperate(const Stream&) { return emulator::can_cooperate(); }

template <class Params>
int resident_teams(void (*)(Params), const Stream&, const Grid& group) {
  return emulator::resident_teams(group);
}

template <class Params>
bool launch(void (*kernel)(Params), const Stream&, const Grid& grid, const Params& params) {
  static_assert(sizeof(Params) <= 4096 && std::is_trivially_copyable_v<Params>);
  const auto call = [](const emulator::Invocation& self) {
    reinterpret_cast<void (*)(Params)>(self.kernel)(*static_cast<const Params*>(self.params));
  };
  return emulator::run(grid, {call, reinterpret_cast<void (*)()>(kernel), &params, sizeof params});
}

using emulator::block_index;
using emulator::block_size;
using emulator::grid_size;
using emulator::thread_index;

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

inline void assert_in_bounds(bool in_bounds) {
  if (!in_bounds) emulator::fail_assertion();
}

inline void sync_block(Site site = {}) { emulator::sync_block(site); }
inline void sync_warp(Site site = {}) { emulator::sync_warp(site); }

template <class T>
T shuffle(T value, int source_lane, Site site = {}) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  const Bits bits = emulator::shuffle(bit_cast<Bits>(value), source_lane & (kWarpSize - 1), site);
  return bit_cast<T>(bits);
}
template <class T>
T shuffle_xor(T value, int lane_mask, Site site = {}) {
  return shuffle(value, thread_index() ^ lane_mask, site);
}

inline int leading_zeros(uint32_t bits) { return std::countl_zero(bits); }

template <std::integral T>
  requires(sizeof(T) == 4)
T atomic_add(T* address, std::type_identity_t<T> value) {
  return emulator::atomic_add(address, value);
}

inline void forget_origin(int&) {}

template <class T>
void store_if(bool wanted, T* address, T value) {
  if (wanted) *address = value;
}

inline void prefetch_if(bool wanted, const void* address) {
  if (wanted) (void)*static_cast<const volatile char*>(address);
}

inline void copy_async(void* shared, const void* global, bool valid = true) {
  emulator::copy_async(shared, global, valid);
}
using emulator::commit_copies;
template <int kPending>
void wait_for_copies(Site site = {}) {
  emulator::wait_for_copies(kPending, site);
}

inline void load_transposed(uint32_t (&fragment)[4], const void* row, Site site = {}) {
  emulator::load_transposed(fragment, row, site);
}
inline void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                Site site = {}) {
  emulator::mma(sums, a, b0, b1, site);
}

inline void signal_counter(uint32_t* counter, Site site = {}) {
  emulator::signal_counter(counter, site);
}
inline void wait_for_counter(const uint32_t* counter, uint32_t target, Site site = {}) {
  emulator::wait_for_counter(counter, target, site);
}

inline void wait_for_last_launch(Site site = {}) { emulator::wait_for_last_launch(site); }

inline void sync_cluster(Site site = {}) { emulator::sync_cluster(site); }
using emulator::close_mailbox;
using emulator::open_mailbox;
inline void expect_bytes(uint64_t* mailbox, int bytes, Site site = {}) {
  emulator::expect_bytes(mailbox, bytes, site);
}
inline void wait_for_mailbox(uint64_t* mailbox, int parity, Site site = {}) {
  emulator::wait_for_mailbox(mailbox, parity, site);
}
using emulator::send_async;

}  // namespace fastrnn
