// Follows two sequences of a tile through the tables that prepare.cu has written.
#pragma once

#include "cuda/rnn/operands.cuh"
#include "cuda/rnn/pass.cuh"

namespace fastrnn::rnn {

// A thread's place in its two sequences, as it walks forward (kStride 1) or backward (-1).
template <int kStride>
class Cursor {
 public:
  int direction, tile, step;
  Visit last[2], now[2], next[2];

  FASTRNN_DEVICE Cursor(const Pass& p, int direction, int tile, int step)
      : direction(direction), tile(tile), step(step) {
    const bool reversed = p.is_reversed(direction);
    stride_ = reversed ? -kStride : kStride;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Sequence mine = sequence(p, i);
      steps_[i] = mine.steps;
      position_[i] = mine.first_position + (reversed ? mine.steps - 1 - step : step);
      last[i] = visit(p, i, -1);
      now[i] = visit(p, i, 0);
      later_[i] = next[i] = visit(p, i, 1);
    }
  }

  // Read afresh each time: it is needed only at the ends, and registers are scarce between them.
  FASTRNN_DEVICE Sequence sequence(const Pass& p, int i) const {
    return p.scratch.sequences[tile * kTile + 2 * quad_lane() + i];
  }

  // For a unit past the last, which never steps.
  FASTRNN_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      steps_[i] = 0;
      last[i] = now[i] = next[i] = later_[i] = {};
    }
  }

  // With `kFar`, `next` is stale until `look_ahead`. That takes two more registers.
  template <bool kFar>
  FASTRNN_DEVICE void advance(const Pass& p) {
    step += kStride;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      position_[i] += stride_;
      last[i] = now[i];
      now[i] = next[i];
      if (!kFar) next[i] = visit(p, i, 1);
    }
  }

  // Once in each step, beside its other loads: a warp that waits for one load waits for them all.
  FASTRNN_DEVICE void look_ahead(const Pass& p) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      next[i] = later_[i];
      later_[i] = visit(p, i, 2);
    }
  }

  // Of the visit `ahead` steps from now.
  FASTRNN_DEVICE uint32_t token(const Pass& p, int i, int ahead) const {
    const Visit visit = ahead < 0 ? last[i] : ahead > 0 ? next[i] : now[i];
    return p.compact ? position_[i] + ahead * stride_ : visit.row();
  }

 private:
  FASTRNN_DEVICE Visit visit(const Pass& p, int i, int ahead) const {
    if (uint32_t(step + kStride * ahead) >= steps_[i]) return {};
    return p.scratch.visits[uint32_t(direction * p.capacity) + position_[i] + ahead * stride_];
  }

  // Unsigned 32-bit indices make an address in one or two instructions.
  uint32_t stride_, steps_[2], position_[2];
  Visit later_[2];
};

}  // namespace fastrnn::rnn
