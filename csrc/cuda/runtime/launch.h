// What a launch is made of, in plain C++: device.cuh and the tests' emulator share these types.
#pragma once

#include <cstdint>

#include "common/args.h"

namespace fastrnn {

constexpr int kWarpSize = 32;
constexpr int kLargestCluster = 8;  // That every GPU with clusters supports.

// Where kernels run: what the boundary adds to every call. The device is the current one.
struct Stream {
  int device;
  void* handle;
  // In calls that run a `Gemm`: torch's cuBLAS handle for this stream, and `gemm_workspace_bytes`
  // of memory that start at a multiple of 256.
  void *blas, *workspace;

  explicit Stream(const Args& args, void* workspace = nullptr)
      : device(args["device"]), handle(args["stream"]), blas(args["blas"]), workspace(workspace) {}
};

// Grids and blocks have one dimension. A grid of no blocks launches nothing.
struct Grid {
  int64_t blocks;
  int threads;
  int64_t shared_bytes = 0;
  int cluster = 0;           // Blocks in a cluster, or 0 for a launch without clusters.
  bool cooperative = false;  // Whether all blocks must be resident together.
  // Whether it may start while the launch before it still runs. Every thread must then call
  // `wait_for_last_launch` before it ends, or touches what that launch does.
  bool overlaps = false;
};

struct DeviceLimits {
  int capability;  // 90 for sm_90.
  int multiprocessors;
  int shared_bytes;  // The most that one block may ask for.
  bool clusters;
};

// `kCount` elements that move in one load or store, at an address that is a multiple of their size.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Packet {
  T items[kCount];
};

using Words = Packet<uint32_t, 4>;

}  // namespace fastrnn
