// Weights that `fastrnn.freeze` packed. fastrnn/reference/formats.py has their shapes.
#pragma once

#include "common/weight_format.h"
#include "torch/call.h"

namespace fastrnn::boundary {

// The format of a packed [gates * units, depth] weight, which this checks.
inline WeightFormat expect_packed(const Call& call, Tensor packed, int64_t gates, int64_t units,
                                  int64_t depth) {
  const Scalar dtype = packed.dtype();
  require(dtype == Scalar::kInt32 || dtype == Scalar::kInt16 || dtype == Scalar::kInt8);
  const WeightFormat format = dtype == Scalar::kInt32   ? WeightFormat::kFloat32
                              : dtype == Scalar::kInt16 ? WeightFormat::kBFloat16
                                                        : WeightFormat::kInt8;
  require(0 < units && units <= packed.numel() && 0 < depth && depth <= packed.numel());
  require(format != WeightFormat::kInt8 || depth <= kDeepestInt8);
  const int64_t strips = gates * ceil_div(units, kStrip);
  call.expect(packed, dtype,
              {strips, strip_lines(format, depth), kStrip, entries_per_word(format)});
  return format;
}

}  // namespace fastrnn::boundary
