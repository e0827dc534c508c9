// cuBLAS's stand-in. Its matrices and its workspace must lie within the call's tensors, the
// workspace turns to NaN, and TF32 drops 13 bits.
#include <algorithm>
#include <cstring>

#include "machine.h"

namespace fastrnn::emulator {
namespace {

void require_inside(const void* data, int64_t rows, int64_t columns, int64_t stride, DType dtype) {
  const auto holds = [&](const Extent& tensor) {
    const int64_t count = (rows - 1) * stride + columns;
    return tensor.holds(reinterpret_cast<uintptr_t>(data), count * element_bytes(dtype));
  };
  if (rows && columns && (stride < columns || std::ranges::none_of(machine.tensors, holds))) {
    throw std::runtime_error("out-of-bounds matrix in a GEMM");
  }
}

std::vector<float> widened(const Gemm& g, Operand x, int64_t rows, int64_t columns) {
  require_inside(x.data, x.transposed ? columns : rows, x.transposed ? rows : columns, x.stride,
                 g.input);
  const uint32_t kept = g.tf32 && g.input == DType::kFloat32 ? ~0u << 13 : ~0u;
  std::vector<float> values(rows * columns);
  dispatch(g.input, [&]<class T>(T) {
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int64_t row = i / columns, column = i % columns;
      const int64_t at = x.transposed ? column * x.stride + row : row * x.stride + column;
      const float value = widen(static_cast<const T*>(x.data)[at]);
      values[i] = bit_cast<float>(bit_cast<uint32_t>(value) & kept);
    }
  });
  return values;
}

}  // namespace

void gemm(const Gemm& g, void* workspace) {
  if (g.m == 0 || g.n == 0) return;
  if (g.output != g.input && g.output != DType::kFloat32) {
    throw std::runtime_error("cuBLAS has no GEMM of these types");
  }
  ++machine.launches;
  ++machine.gemms;
  const int64_t floats = kWorkspaceBytes / sizeof(float);
  require_inside(workspace, 1, floats, floats, DType::kFloat32);
  memset(workspace, 0xff, kWorkspaceBytes);
  require_inside(g.c, g.m, g.n, g.c_stride, g.output);
  const std::vector<float> a = widened(g, g.a, g.m, g.k), b = widened(g, g.b, g.k, g.n);
  for (int64_t i = 0; i < g.m; ++i) {
    std::vector<float> sums(g.n);
    for (int64_t k = 0; k < g.k; ++k) {
      for (int64_t j = 0; j < g.n; ++j) sums[j] += a[i * g.k + k] * b[k * g.n + j];
    }
    dispatch(g.output, [&]<class T>(T) {
      T* row = static_cast<T*>(g.c) + i * g.c_stride;
      for (int64_t j = 0; j < g.n; ++j) row[j] = narrow<T>(sums[j] + (g.add ? widen(row[j]) : 0));
    });
  }
}

}  // namespace fastrnn::emulator
