// Everything a kernel needs from CUDA. Kernels use only these names, `__global__`, `__device__`,
// `__forceinline__`, `__launch_bounds__`, `__grid_constant__`, `min`, `max` and <cmath>, so that
// they also compile for the host against the second version of this header,
// tests/support/emulator/cuda/runtime/device.cuh.
//
// Include it as "cuda/runtime/device.cuh". All 32 lanes of a warp must reach a warp-wide call
// together.
#pragma once

#include <cmath>
#include <concepts>

#include "common/dtype.h"
#include "cuda/runtime/cublas.cuh"
#include "cuda/runtime/host.cuh"

// A bad index must be reported in every build.
#undef NDEBUG
#include <cassert>

#define FASTRNN_DEVICE __device__ __forceinline__

namespace fastrnn {

// ---- Where a thread is ----

FASTRNN_DEVICE int thread_index() { return threadIdx.x; }
FASTRNN_DEVICE int block_index() { return blockIdx.x; }
FASTRNN_DEVICE int block_size() { return blockDim.x; }
FASTRNN_DEVICE int grid_size() { return gridDim.x; }

// The block's `Grid::shared_bytes`, aligned to 16 bytes and holding anything at first.
template <class T>
FASTRNN_DEVICE T* shared_memory() {
  extern __shared__ __align__(16) unsigned char block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

// Reports a bad offset, length or index, which ends the CUDA context. Other threads run on for a
// while, so the kernel must still clamp or skip the access.
FASTRNN_DEVICE void assert_in_bounds(bool in_bounds) {
  assert(in_bounds && "fastrnn: an offset, length or index is out of range");
}

// ---- Barriers, warp-wide exchange and integer atomics ----

FASTRNN_DEVICE void sync_block() { __syncthreads(); }
FASTRNN_DEVICE void sync_warp() { __syncwarp(); }

// These move values of 4 or 8 bytes and order no memory. A lane with no source keeps its own value.
template <class T>
FASTRNN_DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(~0u, value, source_lane);
}
template <class T>
FASTRNN_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}

FASTRNN_DEVICE int leading_zeros(uint32_t bits) { return __clz(bits); }

// On an int or a uint32_t in shared or global memory. It returns the old value and orders nothing.
template <std::integral T>
FASTRNN_DEVICE T atomic_add(T* address, std::type_identity_t<T> value) {
  return atomicAdd(address, value);
}

// ---- Hints to the compiler ----

// Hides where a value came from. What depends on it is then computed again after a long loop, and
// takes no registers during the loop.
FASTRNN_DEVICE void forget_origin(int& value) { asm volatile("" : "+r"(value)); }

// `if (wanted) *address = value`, for 2 to 16 bytes of global memory, as one predicated
// instruction. Left to itself the compiler branches, and a loop that is bound by latency pays for
// every branch.
template <class T>
FASTRNN_DEVICE void store_if(bool wanted, T* address, T value) {
#define FASTRNN_STORE(type, values, ...)                                                         \
  asm volatile("{\n .reg .pred p;\n setp.ne.b32 p, %0, 0;\n @p st.global." type " [%1], " values \
               ";\n}" ::"r"(int{wanted}),                                                        \
               "l"(__cvta_generic_to_global(address)), __VA_ARGS__                               \
               : "memory")
  static_assert(alignof(T) == sizeof(T));
  if constexpr (sizeof(T) == 2) {
    FASTRNN_STORE("b16", "%2", "h"(bit_cast<uint16_t>(value)));
  } else if constexpr (sizeof(T) == 4) {
    FASTRNN_STORE("b32", "%2", "r"(bit_cast<uint32_t>(value)));
  } else if constexpr (sizeof(T) == 8) {
    FASTRNN_STORE("b64", "%2", "l"(bit_cast<uint64_t>(value)));
  } else {
    const auto [words] = bit_cast<Words>(value);
    FASTRNN_STORE("v4.b32", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]),
                  "r"(words[3]));
  }
#undef FASTRNN_STORE
}

// Starts bringing the line at `address` into L2, if it is `wanted`.
FASTRNN_DEVICE void prefetch_if(bool wanted, const void* address) {
  asm volatile("{\n .reg .pred p;\n setp.ne.b32 p, %0, 0;\n @p prefetch.global.L2 [%1];\n}" ::"r"(
                   int{wanted}),
               "l"(__cvta_generic_to_global(address)));
}

// ---- Asynchronous copies from global to shared memory ----

FASTRNN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying 16 aligned bytes, past the L1 cache. Unless `valid`, it writes zeros and reads
// nothing.
FASTRNN_DEVICE void copy_async(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global)), "r"(valid ? 16 : 0)
               : "memory");
}

// Closes a group of this thread's copies.
FASTRNN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's newest `kPending` groups. Other threads need a barrier as well.
template <int kPending>
FASTRNN_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Tensor cores. Below, lane = 4 * quad + member. ----

// Loads four 8 x 8 matrices of 16-bit elements from shared memory. Lane 8 * m + r names row r of
// matrix m (16 aligned bytes); fragment[m] receives column `quad`, rows 2 * member and the next.
FASTRNN_DEVICE void load_transposed(uint32_t (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums[16 x 8] += a[16 x 16] * b[16 x 8], for float16 operands in pairs along K:
//   a[i] is row quad + 8 * (i % 2), pair member + 4 * (i / 2);
//   b0 and b1 are column `quad`, pairs member and member + 4;
//   sums[i] is row quad + 8 * (i / 2), column 2 * member + i % 2.
FASTRNN_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// ---- Waiting for other blocks ----

// Spins until `done()`. The blocks that it waits for are resident, so a wait of half a minute is a
// fault, and a launch error serves the user better than a hung GPU.
template <class Done>
FASTRNN_DEVICE void spin_until(Done done) {
  const auto ticks = [] {  // Of 2^32 ns, or 4.3 s.
    uint32_t now;
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(now));
    return now;
  };
#pragma unroll 1
  for (int attempt = 0; attempt < 64; ++attempt) {  // Most waits never read the slow timer.
    if (done()) return;
  }
  for (const uint32_t start = ticks(); !done();) {
    if (static_cast<int32_t>(ticks() - start) > 8) __trap();
  }
}

// Adds one to a counter in global memory. It releases this thread's earlier accesses, and those
// that a barrier has ordered before it, to whichever thread of the grid sees the new count.
FASTRNN_DEVICE void signal_counter(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(counter))
               : "memory");
}

// Waits until a counter has reached `target`, modulo 2^32. Only for a cooperative launch.
FASTRNN_DEVICE void wait_for_counter(const uint32_t* counter, uint32_t target) {
  spin_until([&] {
    uint32_t count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(count)
                 : "l"(__cvta_generic_to_global(counter))
                 : "memory");
    return static_cast<int32_t>(count - target) >= 0;
  });
}

// In a `Grid` that `overlaps`: waits until the launch before has ended and its writes are visible,
// and only then lets the next one start. So no more than two launches ever run together.
FASTRNN_DEVICE void wait_for_last_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Clusters. Before sm_90 these trap, and `resident_teams` says that no cluster fits. ----

#if __CUDA_ARCH__ >= 900 && FASTRNN_COMPILES_CLUSTERS
#define FASTRNN_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define FASTRNN_CLUSTER_ASM(...) __trap()
#endif

// A barrier for all threads of the cluster. It orders every access but those of `send_async`.
FASTRNN_DEVICE void sync_cluster() {
  FASTRNN_CLUSTER_ASM(
      "barrier.cluster.arrive.release;\n barrier.cluster.wait.acquire;" :: : "memory");
}

// A mailbox is an mbarrier in shared memory that counts bytes. A phase ends once one thread has
// called `expect_bytes` and that many have landed, in either order. A `sync_cluster` must follow
// this call before any use.
FASTRNN_DEVICE void open_mailbox(uint64_t* mailbox) {
  FASTRNN_CLUSTER_ASM(
      "mbarrier.init.shared::cta.b64 [%0], 1;\n fence.mbarrier_init.release.cluster;" ::"r"(
          shared_address(mailbox)) : "memory");
}

// Once nothing will use it again, and before its block ends.
FASTRNN_DEVICE void close_mailbox(uint64_t* mailbox) {
  FASTRNN_CLUSTER_ASM(
      "mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(mailbox)) : "memory");
}

// For fewer than 2^20 bytes, and only once the phase before has been waited for.
FASTRNN_DEVICE void expect_bytes(uint64_t* mailbox, int bytes) {
  FASTRNN_CLUSTER_ASM(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mailbox)),
      "r"(bytes) : "memory");
}

// Waits for the current or the previous phase, named by its parity, and acquires what was sent.
FASTRNN_DEVICE void wait_for_mailbox(uint64_t* mailbox, int parity) {
  spin_until([&] {
    uint32_t done = 0;
    FASTRNN_CLUSTER_ASM(
        "{\n .reg .pred done;\n"
        " mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%1], %2;\n"
        " selp.u32 %0, 1, 0, done;\n}" : "=r"(done) : "r"(shared_address(mailbox)),
        "r"(parity) : "memory");
    return done != 0;
  });
}

// Stores 16 aligned bytes in the shared memory of the cluster's block `rank`, and counts them in a
// mailbox there, with release semantics. `target` and `mailbox` name the same places in this block.
// The cluster must have two blocks or more.
FASTRNN_DEVICE void send_async(int rank, void* target, Words words, uint64_t* mailbox) {
  FASTRNN_CLUSTER_ASM(
      "{\n .reg .b32 target, mailbox;\n"
      " mapa.shared::cluster.u32 target, %0, %2;\n"
      " mapa.shared::cluster.u32 mailbox, %1, %2;\n"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [target], {%3, %4, %5, %6}, [mailbox];\n}" ::"r"(shared_address(target)),
      "r"(shared_address(mailbox)), "r"(rank), "r"(words.items[0]), "r"(words.items[1]),
      "r"(words.items[2]), "r"(words.items[3]) : "memory");
}

#undef FASTRNN_CLUSTER_ASM

}  // namespace fastrnn
