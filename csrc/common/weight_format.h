// The sizes of a weight that `fastrnn.freeze` packed. cpu/gemm/frozen_matmul.h has the layout.
#pragma once

#include "common/portable.h"

namespace fastrnn {

enum class WeightFormat { kFloat32, kBFloat16, kInt8 };

constexpr int kStrip = 16;  // Columns.
// Up to this K, a sum of int8 products fits in 32 bits.
constexpr int64_t kDeepestInt8 = 1 << 17;

constexpr int entries_per_word(WeightFormat format) { return 1 << int(format); }
constexpr int header_lines(WeightFormat format) { return format == WeightFormat::kInt8 ? 2 : 0; }

// The lines of a strip that hold weights, and all its lines.
constexpr int64_t weight_lines(WeightFormat format, int64_t depth) {
  return (depth + entries_per_word(format) - 1) >> int(format);
}
constexpr int64_t strip_lines(WeightFormat format, int64_t depth) {
  return header_lines(format) + weight_lines(format, depth);
}

}  // namespace fastrnn
