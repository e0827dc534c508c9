// Bounds checks of the arrays that describe rows. Kernels run them before they address anything.
#pragma once

#include "common/args.h"

namespace fastrnn {

// offsets[rows + 1] must rise from 0 to `total`.
inline void require_offsets(const int64_t* offsets, int64_t rows, int64_t total) {
  int64_t falls = 0;
  for (int64_t row = 0; row < rows; ++row) falls += offsets[row + 1] < offsets[row];
  require_in_bounds(falls == 0 && offsets[0] == 0 && offsets[rows] == total);
}

// lengths[rows] must lie in [0, limit].
inline void require_lengths(const int64_t* lengths, int64_t rows, int64_t limit) {
  int64_t strays = 0;
  for (int64_t row = 0; row < rows; ++row) strays += uint64_t(lengths[row]) > uint64_t(limit);
  require_in_bounds(strays == 0);
}

}  // namespace fastrnn
