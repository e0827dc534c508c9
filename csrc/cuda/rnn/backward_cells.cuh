// One backward step of a thread's two cells, for every variant of the kernel.
#pragma once

#include "cuda/rnn/cells.cuh"

namespace fastrnn::rnn {

// In each step from the last down: `compute`, `record`, `advance`, `receive`. After step 0:
// `finish`.
template <int kHalves>
class BackwardCells : Cells<-1> {
 public:
  using Walk = Cursor<-1>;

  FASTRNN_DEVICE BackwardCells(const Pass& p, const Walk& cursor, int unit_group)
      : Cells(p, cursor, unit_group), row_scale_(row_scale(p, unit_)) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!exists(p, i)) continue;
      mask_[i] = load(p.state_mask, at_state(p, i), p.dtype, 1);
      dh_[i] = p.scratch.carried_h[at_state(p, i)];
      dstate_[i] = p.scratch.carried_state[at_state(p, i)];
    }
    fetch(p);
  }

  // Before the first `advance<true>`.
  FASTRNN_DEVICE void start_walking(const Pass& p) { cursor_.look_ahead(p); }

  // The matmul of the step after this one. A sequence without that step keeps its grad_hn.
  FASTRNN_DEVICE void receive(Packet<float, 2> sums) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!cursor_.last[i].real()) continue;
      dh_[i] = cursor_.last[i].reset() ? 0 : sums.items[i] * row_scale_ * mask_[i];
    }
  }

  // In place of `receive`, where the carried dh is this step's and lacks only one more matmul.
  FASTRNN_DEVICE void add(Packet<float, 2> sums) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.now[i].real()) dh_[i] += sums.items[i] * row_scale_;
    }
  }

  // Leaves the unit group's dz in `k_tile`, each column with the scale that fills float16's range,
  // so that gradients of any size keep their precision.
  FASTRNN_DEVICE void compute(const Pass& p, KTile<kHalves>& k_tile) {
    if (p.grads.cells) add_grad_cells(p);
    Slots<float, kSlots> operands[2];  // Only the slots that w_hh reaches.
    with_cell(p.cell, [&]<class Cell>(Cell) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        differentiate<Cell>(p, i);
#pragma unroll
        for (int slot = 0; slot < kSlots; ++slot) {
          operands[i][slot] = has_recurrent_term<Cell>(slot) ? dz_[i][slot] : 0;
        }
      }
    });
    float scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [a, b, c, d] = operands[i].items;
      const float largest = fmaxf(fmaxf(fabsf(a), fabsf(b)), fmaxf(fabsf(c), fabsf(d)));
      scales[i] = scale_for(largest_in_lanes<4, 16>(largest));
    }
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const Pair<kHalves> pair(operands[0][slot] * scales[0], operands[1][slot] * scales[1]);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        k_tile.matrices[half][slot][lane()] = pair.words[half];
      }
    }
    if (quad() == 0) {
      reinterpret_cast<ColumnScales*>(k_tile.scales)[quad_lane()] = {inverse_scale(scales[0]),
                                                                     inverse_scale(scales[1])};
    }
  }

  FASTRNN_DEVICE void record(const Pass& p) const {
    with_type(p.dtype, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [a, b, c, d] = dz_[i].items;
        store_as<T>(cursor_.now[i].real(), p.scratch.grad_slots, at_token(p, i, 0), a, b, c, d);
        store_old_h<T>(p, i, h_[i]);
      }
    });
  }

  template <bool kFar>
  FASTRNN_DEVICE void advance(const Pass& p) {
    cursor_.template advance<kFar>(p);
    if (kFar) cursor_.look_ahead(p);
    fetch(p);
    if (kFar) prefetch(p);
  }

  // In place of `advance`, when the next step belongs to another launch.
  FASTRNN_DEVICE void carry(const Pass& p) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.now[i].real()) p.scratch.carried_state[at_state(p, i)] = dstate_[i];
    }
  }

  FASTRNN_DEVICE void finish(const Pass& p) {
    forget_addresses(p);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!exists(p, i)) continue;
      const float h0 = load(p.h0, at_state(p, i), p.dtype);
      with_type(p.dtype, [&]<class T>(T) { store_old_h<T>(p, i, h0); });
      store(p.grads.h0, at_state(p, i), p.dtype, p.has_cell_state ? dh_[i] : dh_[i] + dstate_[i]);
      store(p.grads.c0, at_state(p, i), p.dtype, dstate_[i]);
    }
  }

 private:
  FASTRNN_DEVICE void fetch(const Pass& p) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      slots_[i] = {}, old_state_[i] = 0, grad_h_bits_[i] = 0;  // Frees their registers until now.
      if (!cursor_.now[i].real()) continue;
      slots_[i] = p.slots[at_token(p, i, 0)];
      old_state_[i] = p.old_state[at_token(p, i, 0)];
    }
    const auto fetch_grad_h = [&](const auto* bits) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (cursor_.now[i].real()) grad_h_bits_[i] = bits[at_row(p, cursor_.now[i].row())];
      }
    };
    if (!p.grads.out) return;
    if (p.dtype == DType::kFloat32) {
      fetch_grad_h(static_cast<const uint32_t*>(p.grads.out));
    } else {
      fetch_grad_h(static_cast<const uint16_t*>(p.grads.out));
    }
  }

  // Registers hold only this step's inputs, too late to hide DRAM. The next step's go to L2.
  FASTRNN_DEVICE void prefetch(const Pass& p) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Visit next = cursor_.next[i];
      prefetch_if(next.real(), p.slots + at_token(p, i, 1));
      prefetch_if(next.real(), p.old_state + at_token(p, i, 1));
      const int64_t at = at_row(p, next.row());
      prefetch_if(next.real() && p.grads.out, advanced(p.grads.out, at, p.dtype));
      if (p.grads.cells) prefetch_if(next.real(), advanced(p.grads.cells, at, p.dtype));
    }
  }

  // Rare, so it waits for its loads and takes no registers for a prefetch.
  FASTRNN_DEVICE void add_grad_cells(const Pass& p) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.now[i].real())
        dstate_[i] += load(p.grads.cells, at_row(p, cursor_.now[i].row()), p.dtype);
    }
  }

  // Written without branches, so that the arithmetic of the two cells interleaves.
  template <class Cell>
  FASTRNN_DEVICE void differentiate(const Pass& p, int i) {
    const Visit visit = cursor_.now[i];
    const Slots<float, kSlots> saved = as_slots(slots_[i]);
    const float state = Cell::next_state(saved, old_state_[i]);
    const float dh = dh_[i] + widen_bits(grad_h_bits_[i], p.dtype);
    float dstate = dstate_[i];
    h_[i] = Cell::template output<DeviceMath>(saved[kSlots - 1], state);
    const auto dz = Cell::template differentiate<DeviceMath>(saved, old_state_[i], state, dh,
                                                             dstate, peepholes_);
    dstate_[i] = !visit.real() ? dstate_[i] : visit.reset() ? 0 : dstate;
    dz_[i] = visit.real() ? dz : Slots<float, kSlots>{};
  }

  // This step's h is what the step after it started from.
  template <class T>
  FASTRNN_DEVICE void store_old_h(const Pass& p, int i, float h) const {
    const Visit after = cursor_.last[i];
    store_as<T>(after.real() && p.scratch.old_h, p.scratch.old_h, at_token(p, i, -1),
                after.reset() ? 0 : h * mask_[i]);
  }

  float row_scale_;
  float mask_[2] = {}, dh_[2] = {}, dstate_[2] = {}, old_state_[2];
  uint32_t grad_h_bits_[2];
  Packet<float, kSlots> slots_[2];
  Slots<float, kSlots> dz_[2];
  float h_[2];
};

// A lane's two sums for a unit group, out of the M tile that holds it and a neighbour.
FASTRNN_DEVICE Packet<float, 2> unit_group_sums(const Sums& m_tile, int unit_group) {
  return reinterpret_cast<const Packet<float, 2>*>(&m_tile.lanes[lane()])[unit_group % 2];
}

}  // namespace fastrnn::rnn
