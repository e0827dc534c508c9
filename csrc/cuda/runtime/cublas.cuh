// Runs a `Gemm` with the cuBLAS that torch has loaded, on torch's handle for the current stream.
// The few names that it needs are declared here, so the build needs no cuBLAS.
#pragma once

#include <dlfcn.h>

#include "cuda/runtime/gemm.h"
#include "cuda/runtime/host.cuh"

namespace fastrnn {

// What NVIDIA recommends for the GPU.
inline int64_t gemm_workspace_bytes(int device) {
  return device_attribute(cudaDevAttrComputeCapabilityMajor, device) >= 9 ? 32 << 20 : 4 << 20;
}

class Cublas {
 public:
  // Throws if torch has no cuBLAS.
  static const Cublas& get() {
    static const Cublas library;
    return library;
  }

  // The handle belongs to this thread. torch may have left it in TF32 mode, and by default it lets
  // a split sum be rounded to a 16-bit result's type, so the mode is replaced for the call.
  //
  // So is the workspace, since torch 2.16 sets none. cuBLAS would then allocate outside torch's
  // cache, also in a CUDA graph, and its results could vary while other streams are busy.
  void run(const Stream& stream, const Gemm& g) const {
    void* const handle = stream.blas;
    constexpr int kNoNarrowSums = 16, kFloat32 = 68, kTF32 = 77, kAnyAlgorithm = -1;
    const float one = 1, beta = g.add;
    int mode;
    check(get_math_mode_(handle, &mode));
    check(set_workspace_(handle, stream.workspace, gemm_workspace_bytes(stream.device)));
    check(set_math_mode_(handle, kNoNarrowSums));
    // cuBLAS is column-major, so it computes the transpose: b^T a^T.
    const int status = gemm_(
        handle, g.b.transposed, g.a.transposed, g.n, g.m, g.k, &one, g.b.data, type_of(g.input),
        g.b.stride, g.a.data, type_of(g.input), g.a.stride, &beta, g.c, type_of(g.output),
        g.c_stride, g.tf32 && g.input == DType::kFloat32 ? kTF32 : kFloat32, kAnyAlgorithm);
    set_math_mode_(handle, mode);
    set_stream_(handle, stream.handle);  // Makes the handle forget the workspace.
    check(status);
  }

 private:
  Cublas() {
    void* torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [&]<class Function>(Function& function, const std::string& name) {
      function = reinterpret_cast<Function>(torch ? dlsym(torch, name.c_str()) : nullptr);
      if (!function) throw std::runtime_error("fastrnn: torch has not loaded " + name);
    };
    find(gemm_, "cublasGemmEx_64");
    find(get_math_mode_, "cublasGetMathMode");
    find(set_math_mode_, "cublasSetMathMode");
    find(set_workspace_, "cublasSetWorkspace_v2");
    find(set_stream_, "cublasSetStream_v2");
    find(describe_, "cublasGetStatusString");
  }

  static cudaDataType type_of(DType dtype) {
    if (dtype == DType::kFloat32) return CUDA_R_32F;
    return dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
  }

  void check(int status) const {
    if (status)
      throw std::runtime_error(std::string("fastrnn: cuBLAS error: ") + describe_(status));
  }

  int (*gemm_)(void* handle, int transpose_a, int transpose_b, int64_t m, int64_t n, int64_t k,
               const void* alpha, const void* a, cudaDataType, int64_t lda, const void* b,
               cudaDataType, int64_t ldb, const void* beta, void* c, cudaDataType, int64_t ldc,
               int compute_type, int algorithm);
  int (*get_math_mode_)(void* handle, int* mode);
  int (*set_math_mode_)(void* handle, int mode);
  int (*set_workspace_)(void* handle, void* workspace, size_t bytes);
  int (*set_stream_)(void* handle, void* stream);
  const char* (*describe_)(int status);
};

inline void require_gemm() { Cublas::get(); }

inline void gemm(const Stream& stream, const Gemm& g) {
  if (g.m == 0 || g.n == 0) return;
  if (g.k > 0) return Cublas::get().run(stream, g);
  if (g.add) return;
  const int bytes = element_bytes(g.output);
  check_cuda(cudaMemset2DAsync(g.c, g.c_stride * bytes, 0, g.n * bytes, g.m,
                               static_cast<cudaStream_t>(stream.handle)));
}

}  // namespace fastrnn
