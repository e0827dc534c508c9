// A large matmul, described in plain C++: cuBLAS runs it on a GPU, and a loop in the emulator.
#pragma once

#include "common/dtype.h"

namespace fastrnn {

// A row-major matrix in global memory. If `transposed`, it is the transpose of what is stored.
struct Operand {
  const void* data;
  int64_t stride;  // Between stored rows, in elements.
  bool transposed = false;
};

// c [m, n] = a [m, k] b [k, n], or c += with `add`. Sums are float32, in a fixed order.
struct Gemm {
  int64_t m, n, k;
  Operand a, b;
  DType input;
  bool tf32;  // Whether float32 inputs may be rounded to TF32.
  void* c;
  int64_t c_stride;
  DType output;  // `input`, or float32.
  bool add = false;
};

FASTRNN_INLINE constexpr int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// The address `count` elements after `data`.
template <class Void>
FASTRNN_INLINE Void* advanced(Void* data, int64_t count, DType dtype) {
  return reinterpret_cast<Void*>(reinterpret_cast<uintptr_t>(data) + count * element_bytes(dtype));
}

}  // namespace fastrnn
