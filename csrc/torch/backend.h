// The libraries of kernels that ops launch, and what ops ask of fastrnn/_backend.py.
#pragma once

#include <atomic>

#include "common/args.h"

namespace fastrnn::boundary {

// Either a shared library's kernels, or a Python object that has a method for each, which takes a
// dictionary. Triton's launchers are of that kind, and so are the tests' emulators.
struct Library {
  const std::vector<Kernel>* kernels = nullptr;
  void* object = nullptr;

  int64_t launch(std::string_view name, const Args& args) const;
};

const std::vector<Kernel>* load_kernels(const char* path);

// How a recurrent layer runs on a GPU: see `gpu_settings` in fastrnn/_backend.py.
struct GpuSettings {
  int64_t tf32, variant, layout, inference_bytes;
};

struct Backend {
  Library cpu, cuda, triton;
  bool host_is_gpu = false;  // In the emulators.
  void* module = nullptr;    // fastrnn._backend

  // Whether this device's kernels can run. Python is asked once, and loads them.
  bool ready(int device, bool needs_cuda_build);
  void forget_readiness();

  GpuSettings gpu_settings(bool decoder) const;
  void* cublas_handle() const;
  // torch's C interface tells only that an allocation failed. This raises torch's own error.
  void raise_if_out_of_memory(int device, int64_t bytes) const;

 private:
  static constexpr int kMostDevices = 128;  // torch numbers them in 8 bits, with a sign.
  enum Answer : int8_t { kUnknown, kNo, kYes };
  std::atomic<Answer> answers_[1 + kMostDevices][2] = {};
};

inline Backend backend;

}  // namespace fastrnn::boundary
