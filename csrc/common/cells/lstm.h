// The LSTM cell and its derivative, for host and device:
//
//   i = sigmoid(z_i + p_i c)   f = sigmoid(z_f + p_f c)   g = tanh(z_g)
//   c' = f c + i g             o = sigmoid(z_o + p_o c')  h' = o tanh(c')
//
// V is float or a vector of floats, and Math supplies its sigmoid and tanh. The peepholes p are
// optional.
#pragma once

#include "common/portable.h"

namespace fastrnn {

// A token's entry in the cache is [i, f, g, o, c'], each `hidden` wide.
constexpr int kGates = 4, kCachedParts = 5;

template <class V>
struct Gates {
  V i, f, g, o;
};

template <class V>
struct Peepholes {
  bool used;
  V i, f, o;
};

template <class V>
FASTRNN_INLINE V next_cell(const Gates<V>& gates, V c) {
  return gates.f * c + gates.i * gates.g;
}

template <class Math, class V>
FASTRNN_INLINE V hidden_state(V o, V c) {
  return o * Math::tanh(c);
}

// Turns the pre-activations `z` into the gates, and advances `c`.
template <class Math, class V>
FASTRNN_INLINE void advance_cell(Gates<V>& z, V& c, const Peepholes<V>& p) {
  if (p.used) {
    z.i += p.i * c;
    z.f += p.f * c;
  }
  z.i = Math::sigmoid(z.i);
  z.f = Math::sigmoid(z.f);
  z.g = Math::tanh(z.g);
  c = next_cell(z, c);
  if (p.used) z.o += p.o * c;
  z.o = Math::sigmoid(z.o);
}

// The same, and returns h'.
template <class Math, class V>
FASTRNN_INLINE V cell_forward(Gates<V>& z, V& c, const Peepholes<V>& p) {
  advance_cell<Math>(z, c, p);
  return hidden_state<Math>(z.o, c);
}

// Returns the gradient of the pre-activations, and turns `dc` from that of c' into that of c.
// The peepholes' gradients are (dz.i * c, dz.f * c, dz.o * c').
template <class Math, class V>
FASTRNN_INLINE Gates<V> cell_backward(const Gates<V>& gates, V c, V next_c, V dh, V& dc,
                                      const Peepholes<V>& p) {
  const auto [i, f, g, o] = gates;
  const V squashed = Math::tanh(next_c);
  Gates<V> dz;
  dz.o = dh * squashed * (o - o * o);
  dc += dh * o * (1.0f - squashed * squashed);
  if (p.used) dc += p.o * dz.o;
  dz.i = dc * g * (i - i * i);
  dz.f = dc * c * (f - f * f);
  dz.g = dc * i * (1.0f - g * g);
  dc *= f;
  if (p.used) dc += p.i * dz.i + p.f * dz.f;
  return dz;
}

}  // namespace fastrnn
