// Integer helpers for code that compiles for both host and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FASTRNN_INLINE __host__ __device__ __forceinline__
#else
#define FASTRNN_INLINE inline __attribute__((always_inline))
#endif

namespace fastrnn {

FASTRNN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FASTRNN_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

struct Range {
  int64_t begin, end;
  FASTRNN_INLINE constexpr int64_t size() const { return end - begin; }
};

// One of `parts` consecutive ranges of [0, count), whose sizes differ by one at most.
FASTRNN_INLINE constexpr Range partition(int64_t count, int64_t part, int64_t parts) {
  if (parts == 1) return {0, count};  // Spares a small call two divisions.
  return {count * part / parts, count * (part + 1) / parts};
}

}  // namespace fastrnn
