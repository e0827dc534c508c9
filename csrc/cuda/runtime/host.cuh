// The host's half of device.cuh: launches, and questions about the device.
#pragma once

#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <set>
#include <tuple>

#include "cuda/runtime/launch.h"

// `st.async` came with CUDA 12.1.
#define FASTRNN_COMPILES_CLUSTERS (CUDART_VERSION >= 12010)

namespace fastrnn {

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or a later, valid call would report it again.
  throw std::runtime_error(std::string("fastrnn: CUDA error: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr which, int device) {
  static std::mutex mutex;
  static std::map<std::pair<cudaDeviceAttr, int>, int> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({which, device}); found != known.end()) return found->second;
  int value;
  check_cuda(cudaDeviceGetAttribute(&value, which, device));
  return known[{which, device}] = value;
}

inline DeviceLimits device_limits(int device) {
  const auto attribute = [&](cudaDeviceAttr which) { return device_attribute(which, device); };
  return {
      .capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                    attribute(cudaDevAttrComputeCapabilityMinor),
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
      .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .clusters = FASTRNN_COMPILES_CLUSTERS && attribute(cudaDevAttrClusterLaunch) != 0,
  };
}

// The architecture whose source a kernel was compiled from: 80 on an H100 that runs sm_80's PTX.
// Throws if the driver is too old, or if the build holds no code for the GPU.
template <class Params>
int compiled_architecture(void (*kernel)(Params)) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion;
}

// A kernel gets more than 48 KiB of shared memory only once it has asked, on each device.
inline void allow_shared_memory(const void* kernel, int device, int64_t bytes) {
  if (bytes <= 48 * 1024) return;
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.contains({kernel, device})) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  device_limits(device).shared_bytes));
  allowed.insert({kernel, device});
}

// What a stream runs in. A green context has only part of the device.
struct Context {
  void *ordinary = nullptr, *green = nullptr;
  bool known = false;  // Not by a build or a driver before CUDA 12.5.

  auto operator<=>(const Context&) const = default;
};

inline Context context_of(const Stream& stream) {
  Context context;
#if CUDART_VERSION >= 12050
  // A capturing stream refuses some queries, such as cuStreamGetDevice. NVIDIA's libraries ask it
  // for its context instead.
  using ContextsOf = int (*)(void* stream, void** context, void** green_context);
  static const auto contexts_of = [] {
    void* function = nullptr;
    cudaDriverEntryPointQueryResult found;
    const cudaError_t status = cudaGetDriverEntryPointByVersion("cuStreamGetCtx", &function, 12050,
                                                                cudaEnableDefault, &found);
    if (status != cudaSuccess) cudaGetLastError();
    return reinterpret_cast<ContextsOf>(status == cudaSuccess ? function : nullptr);
  }();
  if (!contexts_of) return context;
  // A new thread, such as autograd's, may have no context yet. It will get the primary one.
  constexpr int kNoContext = 201;
  const int status = contexts_of(stream.handle, &context.ordinary, &context.green);
  context.known = status == 0 || status == kNoContext;
#endif
  return context;
}

// Whether a cooperative launch on this stream can count on all of the device. Under MPS or in a
// green context it has only part of it.
inline bool blocks_can_cooperate(const Stream& stream) {
#if CUDART_VERSION >= 12050
  const Context context = context_of(stream);
  return context.known && !context.green &&
         device_attribute(cudaDevAttrCooperativeLaunch, stream.device) &&
         !device_attribute(cudaDevAttrMpsEnabled, stream.device);
#else
  return false;
#endif
}

// Whether a `Grid` that `overlaps` really may: the kernel must have been compiled to wait.
template <class Params>
bool can_overlap(void (*kernel)(Params), const Stream& stream) {
  static std::mutex mutex;
  static std::map<int, bool> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(stream.device); found != known.end()) return found->second;
  return known[stream.device] = compiled_architecture(kernel) >= 90;
}

// Names a buffer within a tensor. The emulator then checks accesses against the buffers alone.
inline void note_buffer(const void*, int64_t /* bytes */) {}

// A `Grid` as the runtime wants it.
class LaunchConfig {
 public:
  LaunchConfig(const Stream& stream, const Grid& grid) {
    config_.gridDim = dim3(static_cast<unsigned>(grid.blocks));
    config_.blockDim = dim3(grid.threads);
    config_.dynamicSmemBytes = grid.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(stream.handle);
    config_.attrs = &attribute_;
    config_.numAttrs = grid.cluster || grid.cooperative || grid.overlaps;
    if (grid.cluster) {
      attribute_.id = cudaLaunchAttributeClusterDimension;
      attribute_.val.clusterDim.x = grid.cluster;
      attribute_.val.clusterDim.y = attribute_.val.clusterDim.z = 1;
    } else if (grid.cooperative) {
      attribute_.id = cudaLaunchAttributeCooperative;
      attribute_.val.cooperative = 1;
    } else if (grid.overlaps) {
      attribute_.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      attribute_.val.programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attribute_{};
};

// How many copies of `team`, a cluster or any set of blocks, the device can hold at once.
template <class Params>
int resident_teams(void (*kernel)(Params), const Stream& stream, const Grid& team) {
  static std::mutex mutex;
  static std::map<std::tuple<void (*)(Params), int, Context, int64_t, int, int64_t>, int> known;
  const std::lock_guard lock(mutex);
  const std::tuple key{kernel,      stream.device, context_of(stream),
                       team.blocks, team.threads,  team.shared_bytes};
  if (const auto found = known.find(key); found != known.end()) return found->second;

  allow_shared_memory(reinterpret_cast<const void*>(kernel), stream.device, team.shared_bytes);
  int count = 0;
  if (!team.cluster) {
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, team.threads,
                                                             team.shared_bytes));
    count = count * device_limits(stream.device).multiprocessors / team.blocks;
  } else if (compiled_architecture(kernel) >= 90 &&
             cudaOccupancyMaxActiveClusters(&count, kernel, LaunchConfig(stream, team).get()) !=
                 cudaSuccess) {
    cudaGetLastError();  // The cluster is too large for this device, or for this slice of it.
    count = 0;
  }
  return known[key] = count;
}

// Returns false, having run nothing, if the blocks of a cooperative grid cannot all be resident.
template <class Params>
bool launch(void (*kernel)(Params), const Stream& stream, Grid grid, const Params& params) {
  if (grid.blocks == 0) return true;
  if (grid.blocks > INT32_MAX) throw std::length_error("fastrnn: too many blocks for one launch");
  grid.overlaps = grid.overlaps && can_overlap(kernel, stream);
  allow_shared_memory(reinterpret_cast<const void*>(kernel), stream.device, grid.shared_bytes);
  const cudaError_t status = cudaLaunchKernelEx(LaunchConfig(stream, grid).get(), kernel, params);
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();
    return false;
  }
  check_cuda(status);
  return true;
}

}  // namespace fastrnn
