// The Elman cell, h' = tanh(z) or max(z, 0). Its derivative follows from h', so it saves no slot.
#pragma once

#include "common/cells/cell.h"

namespace fastrnn {

template <bool Relu>
struct RnnCell {
  static constexpr int kGates = 1, kSlots = 1, kSavedSlots = 0;
  static constexpr bool kHasCellState = false;

  static FASTRNN_INLINE constexpr int recurrent_slot(int gate) { return gate; }

  template <class Math, class V>
  static FASTRNN_INLINE void advance(Slots<V, 1>& z, V& h, const Peepholes<V>&) {
    if constexpr (Relu) {
      h = z[0] < 0.0f ? V{} : z[0];  // NaN stays NaN.
    } else {
      h = Math::tanh(z[0]);
    }
  }

  template <class Math, class V>
  static FASTRNN_INLINE V output(V, V h) {
    return h;
  }

  template <class Math, class V>
  static FASTRNN_INLINE Slots<V, 1> differentiate(const Slots<V, 1>&, V, V h, V dh, V& dstate,
                                                  const Peepholes<V>&) {
    dh += dstate;
    dstate = V{};
    if constexpr (Relu) {
      return {{h <= 0.0f ? V{} : dh}};
    } else {
      return {{dh * (1.0f - h * h)}};
    }
  }
};

}  // namespace fastrnn
