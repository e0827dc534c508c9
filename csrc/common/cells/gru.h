// The GRU cell. Its slots are r, z, and the candidate's input and recurrent terms:
//
//   r = sigmoid(z_r)   z = sigmoid(z_z)   n = tanh(n_x + r n_h)   h' = (1 - z) n + z h
//
// It saves r, z, n and n_h.
#pragma once

#include "common/cells/cell.h"

namespace fastrnn {

struct GruCell {
  static constexpr int kGates = 3, kSlots = 4, kSavedSlots = 4;
  static constexpr bool kHasCellState = false;

  static FASTRNN_INLINE constexpr int recurrent_slot(int gate) { return gate == 2 ? 3 : gate; }

  template <class V>
  static FASTRNN_INLINE V next_state(const Slots<V, 4>& saved, V h) {
    return saved[2] + saved[1] * (h - saved[2]);
  }

  template <class Math, class V>
  static FASTRNN_INLINE void advance(Slots<V, 4>& slots, V& h, const Peepholes<V>&) {
    auto& [r, z, n, n_h] = slots.items;
    r = Math::sigmoid(r);
    z = Math::sigmoid(z);
    n = Math::tanh(n + r * n_h);
    h = next_state(slots, h);
  }

  template <class Math, class V>
  static FASTRNN_INLINE V output(V, V h) {
    return h;
  }

  template <class Math, class V>
  static FASTRNN_INLINE Slots<V, 4> differentiate(const Slots<V, 4>& saved, V old_h, V, V dh,
                                                  V& dstate, const Peepholes<V>&) {
    const auto& [r, z, n, n_h] = saved.items;
    dh += dstate;
    dstate = dh * z;
    const V dn = dh * (1.0f - z) * (1.0f - n * n);
    return {{dn * n_h * (r - r * r), dh * (old_h - n) * (z - z * z), dn, dn * r}};
  }
};

}  // namespace fastrnn
