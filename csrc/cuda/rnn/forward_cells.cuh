// One forward step of a thread's two cells, for every variant of the kernel.
#pragma once

#include "cuda/rnn/cells.cuh"

namespace fastrnn::rnn {

// In each step: `compute`, `fetch`, pass on `operand`, `record`, `advance`. After the last:
// `finish`.
template <int kHalves>
class ForwardCells : Cells<1> {
 public:
  using Walk = Cursor<1>;

  FASTRNN_DEVICE ForwardCells(const Pass& p, const Walk& cursor, int unit_group)
      : Cells(p, cursor, unit_group) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      row_scales_[slot] = row_scale(p, (unit_group * kSlots + slot) * kUnitGroup + quad());
    }
    if (p.scratch.bias && unit_ < p.hidden) bias_ = p.scratch.bias[column_];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!exists(p, i)) continue;
      load_scales(p, i, cursor_.step);
      state_[i] = p.scratch.carried_state[at_state(p, i)];
      if (cursor_.now[i].real()) inputs_[i] = p.slots[at_token(p, i, 0)];
    }
  }

  // The h that step 0 multiplies.
  FASTRNN_DEVICE Pair<kHalves> first_operand(const Pass& p) {
    float scaled[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!exists(p, i)) continue;
      h_[i] = p.scratch.carried_h[at_state(p, i)];
      scaled[i] =
          h_[i] * load(p.state_mask, at_state(p, i), p.dtype, 1) * inverse_scale(incoming_[i]);
    }
    return {scaled[0], scaled[1]};
  }

  // `sums` are the unit group's two M tiles of the matmul.
  FASTRNN_DEVICE void compute(const Pass& p, const float (&sums)[2][4]) {
    with_cell(p.cell, [&]<class Cell>(Cell) {
#pragma unroll
      for (int i = 0; i < 2; ++i) fill_slots<Cell>(i, sums);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float state = old_state_[i];
        Cell::template advance<DeviceMath>(slots_[i], state, peepholes_);
        const float h = Cell::template output<DeviceMath>(slots_[i][kSlots - 1], state);
        if (cursor_.now[i].real()) h_[i] = h, state_[i] = state;
      }
    });
  }

  // Starts the loads of the next step.
  template <bool kFar>
  FASTRNN_DEVICE void fetch(const Pass& p) {
    if (kFar) cursor_.look_ahead(p);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.next[i].real()) inputs_[i] = p.slots[at_token(p, i, 1)];
    }
  }

  // The h that the next step multiplies: zero for a unit past the last, which never steps.
  FASTRNN_DEVICE Pair<kHalves> operand() const {
    return {h_[0] * outgoing_[0], h_[1] * outgoing_[1]};
  }

  FASTRNN_DEVICE void record(const Pass& p) const {
    const auto store_rows = [&](void* tensor, const float (&values)[2]) {
      with_type(p.dtype, [&]<class T>(T) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          store_as<T>(cursor_.now[i].real(), tensor, at_row(p, cursor_.now[i].row()), values[i]);
        }
      });
    };
    store_rows(p.results.out, h_);
    if (p.results.cells) store_rows(p.results.cells, state_);
    if (!p.old_state) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      store_if(cursor_.now[i].real(), p.slots + at_token(p, i, 0),
               bit_cast<Packet<float, kSlots>>(slots_[i]));
      store_if(cursor_.now[i].real(), p.old_state + at_token(p, i, 0), old_state_[i]);
    }
  }

  template <bool kFar>
  FASTRNN_DEVICE void advance(const Pass& p) {
    cursor_.template advance<kFar>(p);
    const bool restarts = !p.has_cell_state && (cursor_.now[0].reset() || cursor_.now[1].reset());
    if (cursor_.step > 1 && !restarts) return;
    // Reading the scales again where they change spares registers. A step that is reset ignores its
    // matmul, so the next step's scale serves for both.
    forget_addresses(p);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (exists(p, i)) load_scales(p, i, cursor_.step + 1);
    }
  }

  // In place of `advance`, when the next step belongs to another launch.
  FASTRNN_DEVICE void carry(const Pass& p) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.next[i].real()) {
        p.scratch.carried_state[at_state(p, i)] = state_[i];
      } else if (cursor_.now[i].real()) {
        finish(p, i);
      }
    }
  }

  FASTRNN_DEVICE void finish(const Pass& p) {
    forget_addresses(p);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (exists(p, i)) finish(p, i);
    }
  }

 private:
  FASTRNN_DEVICE void load_scales(const Pass& p, int i, int incoming_step) {
    const StateScales scales = p.scratch.state_scales[at_sequence(p, i)];
    incoming_[i] = inverse_scale(scales.at(incoming_step));
    outgoing_[i] = scales.at(cursor_.step + 1) * load(p.state_mask, at_state(p, i), p.dtype, 1);
  }

  // A row of zeros times an infinity is NaN, so the terms that a slot lacks are left out.
  template <class Cell>
  FASTRNN_DEVICE void fill_slots(int i, const float (&sums)[2][4]) {
    const bool reset = cursor_.now[i].reset();
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      float& z = slots_[i][slot] = bias_.items[slot];
      if (slot < Cell::kGates) z += inputs_[i].items[slot];
      if (!has_recurrent_term<Cell>(slot)) continue;
      z += (reset ? 0 : sums[slot / 2][slot % 2 * 2 + i] * incoming_[i]) * row_scales_[slot];
    }
    old_state_[i] = reset ? 0 : state_[i];
  }

  // The next span of steps, if there is one, starts from the carried state.
  FASTRNN_DEVICE void finish(const Pass& p, int i) const {
    p.scratch.carried_h[at_state(p, i)] = h_[i];
    p.scratch.carried_state[at_state(p, i)] = state_[i];
    store(p.results.hn, at_state(p, i), p.dtype, h_[i]);
    store(p.results.cn, at_state(p, i), p.dtype, state_[i]);
  }

  float row_scales_[kSlots];
  float incoming_[2] = {}, outgoing_[2] = {};
  float state_[2] = {}, h_[2] = {}, old_state_[2];
  Packet<float, kSlots> bias_ = {}, inputs_[2] = {};
  Slots<float, kSlots> slots_[2];
};

}  // namespace fastrnn::rnn
