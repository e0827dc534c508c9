// What a recurrent cell is, for host and device. A cell is a struct of constants and formulas over
// one unit. V is float or a vector of floats, and Math supplies its sigmoid and tanh.
//
// A unit carries one float32 state from step to step: c if the cell has one, and h otherwise. Each
// gate has an input term, x W_ih^T + b_ih, and a recurrent term, h W_hh^T + b_hh. They reach the
// cell in slots: slot g starts as gate g's input term, any later slot as zero, and gate g's
// recurrent term is added to slot recurrent_slot(g).
//
//   kGates, kSlots, recurrent_slot(gate)
//   kSavedSlots          The first slots, which the backward pass needs beside the state.
//   kHasCellState        Whether the state is c. Only then are there peepholes.
//   advance(z, state, peepholes)
//                        Advances the state, and turns the slots z into what is saved.
//   output(last, state)  h, from the last slot and the state as `advance` left them.
//   differentiate(saved, old_state, state, dh, dstate, peepholes)
//                        Returns the gradient of the slots, and turns `dstate` from the gradient
//                        of `state` into that of `old_state`. `dh` is that of the output.
#pragma once

#include "common/portable.h"

namespace fastrnn {

template <class V, int Count>
struct Slots {
  V items[Count];

  FASTRNN_INLINE V& operator[](int slot) { return items[slot]; }
  FASTRNN_INLINE const V& operator[](int slot) const { return items[slot]; }
};

template <class V>
struct Peepholes {
  bool used;
  V i, f, o;
};

}  // namespace fastrnn
