// What a thread's two cells have in common in both passes, for every variant of the kernel.
//
// A lane owns unit `quad()` of a unit group, for sequences 2 * quad_lane() and the next of a tile:
// where `mma` leaves their four slots. Loads run a step ahead of their use.
#pragma once

#include "cuda/rnn/cursor.cuh"

namespace fastrnn::rnn {

// From the hardware's exp2 and reciprocal, each good to 2 units in the last place.
struct DeviceMath {
  FASTRNN_INLINE static float logistic(float x, float steepness) {
    float y = x * (-1.44269504f * steepness);
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %0;\n add.f32 %0, %0, 1.0;\n rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
    return y;
#else
    return 1 / (1 + exp2f(y));
#endif
  }

  FASTRNN_INLINE static float sigmoid(float x) { return logistic(x, 1); }

  // Near zero the difference would cancel, so Taylor's series takes over.
  FASTRNN_INLINE static float tanh(float x) {
    const float square = x * x, difference = 2 * logistic(x, 2) - 1;
    const float series = x + x * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
    return square < 1.f / 16 ? series : difference;
  }
};

template <int kStride>
class Cells {
 protected:
  FASTRNN_DEVICE Cells(const Pass& p, const Cursor<kStride>& cursor, int unit_group)
      : cursor_(cursor),
        unit_(unit_group * kUnitGroup + quad()),
        column_(cursor.direction * p.hidden + unit_),
        peepholes_{p.peepholes != nullptr} {
    if (unit_ >= p.hidden) {
      cursor_.clear();
    } else if (peepholes_.used) {
      const int first = 3 * cursor.direction * p.hidden + unit_;
      peepholes_.i = load(p.peepholes, first, p.dtype);
      peepholes_.f = load(p.peepholes, first + p.hidden, p.dtype);
      peepholes_.o = load(p.peepholes, first + 2 * p.hidden, p.dtype);
    }
  }

  FASTRNN_DEVICE bool exists(const Pass& p, int i) const {
    return unit_ < p.hidden && cursor_.sequence(p, i).index >= 0;
  }

  // Indices into [D, B], [D, B, H], [rows, D, H] and [tokens, D, H].
  FASTRNN_DEVICE int64_t at_sequence(const Pass& p, int i) const {
    return cursor_.direction * p.batch + cursor_.sequence(p, i).index;
  }
  FASTRNN_DEVICE int64_t at_state(const Pass& p, int i) const {
    return at_sequence(p, i) * p.hidden + unit_;
  }
  FASTRNN_DEVICE int64_t at_row(const Pass& p, uint32_t row) const {
    return uint64_t{row} * uint32_t(p.width) + column_;
  }
  FASTRNN_DEVICE int64_t at_token(const Pass& p, int i, int ahead) const {
    return at_row(p, cursor_.token(p, i, ahead));
  }

  FASTRNN_DEVICE float row_scale(const Pass& p, int row) const {
    const int first = cursor_.direction * p.matrix.m_tiles * kMTile;
    return unit_ < p.hidden ? p.scratch.row_scales[first + row] : 0;
  }

  FASTRNN_DEVICE void forget_addresses(const Pass& p) {
    forget_origin(cursor_.direction);
    forget_origin(cursor_.tile);
    unit_ = column_ - cursor_.direction * p.hidden;
  }

  Cursor<kStride> cursor_;
  int unit_;
  uint32_t column_;
  Peepholes<float> peepholes_;
};

}  // namespace fastrnn::rnn
