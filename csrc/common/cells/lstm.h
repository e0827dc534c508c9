// The LSTM cell. Its slots are its four gates, all saved, and the peepholes p are optional:
//
//   i = sigmoid(z_i + p_i c)   f = sigmoid(z_f + p_f c)   g = tanh(z_g)
//   c' = f c + i g             o = sigmoid(z_o + p_o c')  h' = o tanh(c')
#pragma once

#include "common/cells/cell.h"

namespace fastrnn {

struct LstmCell {
  static constexpr int kGates = 4, kSlots = 4, kSavedSlots = 4;
  static constexpr bool kHasCellState = true;

  static FASTRNN_INLINE constexpr int recurrent_slot(int gate) { return gate; }

  template <class V>
  static FASTRNN_INLINE V next_state(const Slots<V, 4>& saved, V c) {
    return saved[1] * c + saved[0] * saved[2];
  }

  template <class Math, class V>
  static FASTRNN_INLINE void advance(Slots<V, 4>& z, V& c, const Peepholes<V>& p) {
    auto& [i, f, g, o] = z.items;
    if (p.used) {
      i += p.i * c;
      f += p.f * c;
    }
    i = Math::sigmoid(i);
    f = Math::sigmoid(f);
    g = Math::tanh(g);
    c = next_state(z, c);
    if (p.used) o += p.o * c;
    o = Math::sigmoid(o);
  }

  template <class Math, class V>
  static FASTRNN_INLINE V output(V o, V c) {
    return o * Math::tanh(c);
  }

  // The peepholes' gradients are (dz_i old_c, dz_f old_c, dz_o c).
  template <class Math, class V>
  static FASTRNN_INLINE Slots<V, 4> differentiate(const Slots<V, 4>& saved, V old_c, V c, V dh,
                                                  V& dc, const Peepholes<V>& p) {
    const auto& [i, f, g, o] = saved.items;
    const V squashed = Math::tanh(c);
    const V dz_o = dh * squashed * (o - o * o);
    dc += dh * o * (1.0f - squashed * squashed);
    if (p.used) dc += p.o * dz_o;
    const V dz_i = dc * g * (i - i * i), dz_f = dc * old_c * (f - f * f);
    const V dz_g = dc * i * (1.0f - g * g);
    dc *= f;
    if (p.used) dc += p.i * dz_i + p.f * dz_f;
    return {{dz_i, dz_f, dz_g, dz_o}};
  }
};

// The same by the gates' names, for kernels that run only an LSTM.
constexpr int kGates = LstmCell::kGates, kCachedParts = LstmCell::kSavedSlots + 1;

template <class V>
struct Gates {
  V i, f, g, o;

  FASTRNN_INLINE Slots<V, 4> slots() const { return {{i, f, g, o}}; }
  static FASTRNN_INLINE Gates of(const Slots<V, 4>& z) { return {z[0], z[1], z[2], z[3]}; }
};

template <class V>
FASTRNN_INLINE V next_cell(const Gates<V>& gates, V c) {
  return LstmCell::next_state(gates.slots(), c);
}

template <class Math, class V>
FASTRNN_INLINE V hidden_state(V o, V c) {
  return LstmCell::output<Math>(o, c);
}

template <class Math, class V>
FASTRNN_INLINE void advance_cell(Gates<V>& gates, V& c, const Peepholes<V>& p) {
  Slots<V, 4> z = gates.slots();
  LstmCell::advance<Math>(z, c, p);
  gates = Gates<V>::of(z);
}

template <class Math, class V>
FASTRNN_INLINE V cell_forward(Gates<V>& z, V& c, const Peepholes<V>& p) {
  advance_cell<Math>(z, c, p);
  return hidden_state<Math>(z.o, c);
}

template <class Math, class V>
FASTRNN_INLINE Gates<V> cell_backward(const Gates<V>& gates, V c, V next_c, V dh, V& dc,
                                      const Peepholes<V>& p) {
  return Gates<V>::of(LstmCell::differentiate<Math>(gates.slots(), c, next_c, dh, dc, p));
}

}  // namespace fastrnn
