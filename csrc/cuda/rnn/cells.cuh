// One step of a thread's two cells, forward and backward, for every variant of the kernel.
//
// Lane 4 * group + member of a warp owns unit `group` of an octet, for sequences 2 * member and the
// next of a tile: where `mma` leaves their four gates. Loads run a step ahead of their use.
#pragma once

#include "common/cells/lstm.h"
#include "cuda/rnn/cursor.cuh"

namespace fastrnn::lstm {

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

// What the cells of both passes have in common.
template <int kStride>
class Cells {
 protected:
  FASTRNN_DEVICE Cells(const Pass& p, const Cursor<kStride>& cursor, int octet)
      : cursor_(cursor),
        unit_(octet * kOctet + lane_group()),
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
    const int first = cursor_.direction * p.matrix.strips * kStripRows;
    return unit_ < p.hidden ? p.scratch.row_scales[first + row] : 0;
  }

  FASTRNN_DEVICE void forget_addresses(const Pass& p) {
    forget_origin(cursor_.direction);
    forget_origin(cursor_.tile);
    unit_ = column_ - cursor_.direction * p.hidden;
  }

  FASTRNN_DEVICE void store_last_state(const Pass& p, int i, float h, float c) const {
    store(p.last_h, at_state(p, i), p.dtype, h);
    store(p.last_c, at_state(p, i), p.dtype, c);
  }

  Cursor<kStride> cursor_;
  int unit_;
  uint32_t column_;
  Peepholes<float> peepholes_;
};

// In each step: `compute`, `fetch`, pass on `operand`, `record`, `advance`. After the last:
// `finish`.
template <int kPlanes>
class ForwardCells : Cells<1> {
 public:
  using Walk = Cursor<1>;

  FASTRNN_DEVICE ForwardCells(const Pass& p, const Walk& cursor, int octet)
      : Cells(p, cursor, octet) {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      row_scales_[gate] = row_scale(p, (octet * kGates + gate) * kOctet + lane_group());
    }
    if (p.scratch.bias && unit_ < p.hidden) bias_ = p.scratch.bias[column_];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!exists(p, i)) continue;
      const StateScales scales = p.scratch.state_scales[at_sequence(p, i)];
      incoming_[i] = inverse_scale(cursor_.step == 0 ? scales.first : scales.later);
      outgoing_[i] = scales.later * load(p.state_mask, at_state(p, i), p.dtype, 1);
      c_[i] = p.scratch.carried_c[at_state(p, i)];
      if (cursor_.now[i].real()) inputs_[i] = p.gates[at_token(p, i, 0)];
    }
  }

  // The h that step 0 multiplies.
  FASTRNN_DEVICE Pair<kPlanes> first_operand(const Pass& p) {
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

  // `sums` are the octet's two strips of the product.
  FASTRNN_DEVICE void compute(const Pass& p, const float (&sums)[2][4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const bool cut = cursor_.now[i].cut();
      const auto activation = [&](int gate) {
        const float sum = cut ? 0 : sums[gate / 2][gate % 2 * 2 + i] * incoming_[i];
        return sum * row_scales_[gate] + (inputs_[i].items[gate] + bias_.items[gate]);
      };
      gates_[i] = {activation(0), activation(1), activation(2), activation(3)};
      old_c_[i] = cut ? 0 : c_[i];
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float c = old_c_[i];
      const float h = cell_forward<DeviceMath>(gates_[i], c, peepholes_);
      if (cursor_.now[i].real()) h_[i] = h, c_[i] = c;
    }
  }

  // Starts the loads of the next step.
  template <bool kFar>
  FASTRNN_DEVICE void fetch(const Pass& p) {
    if (kFar) cursor_.look_ahead(p);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.next[i].real()) inputs_[i] = p.gates[at_token(p, i, 1)];
    }
  }

  // The h that the next step multiplies: zero for a unit past the last, which never steps.
  FASTRNN_DEVICE Pair<kPlanes> operand() const {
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
    store_rows(p.each_h, h_);
    if (p.each_c) store_rows(p.each_c, c_);
    if (!p.old_c) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [input, forget, candidate, output] = gates_[i];
      store_if(cursor_.now[i].real(), p.gates + at_token(p, i, 0),
               {input, forget, candidate, output});
      store_if(cursor_.now[i].real(), p.old_c + at_token(p, i, 0), old_c_[i]);
    }
  }

  template <bool kFar>
  FASTRNN_DEVICE void advance(const Pass& p) {
    cursor_.template advance<kFar>(p);
    if (cursor_.step > 1) return;
    // Reading the later steps' scale again spares two registers.
    forget_addresses(p);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (exists(p, i))
        incoming_[i] = inverse_scale(p.scratch.state_scales[at_sequence(p, i)].later);
    }
  }

  // In place of `advance`, when the next step belongs to another launch.
  FASTRNN_DEVICE void carry(const Pass& p) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.next[i].real()) {
        p.scratch.carried_c[at_state(p, i)] = c_[i];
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
  // The next span of steps, if there is one, starts from the carried state.
  FASTRNN_DEVICE void finish(const Pass& p, int i) const {
    p.scratch.carried_h[at_state(p, i)] = h_[i];
    p.scratch.carried_c[at_state(p, i)] = c_[i];
    store_last_state(p, i, h_[i], c_[i]);
  }

  float row_scales_[kGates];
  float incoming_[2] = {}, outgoing_[2] = {};
  float c_[2] = {}, h_[2] = {}, old_c_[2];
  Packet<float, 4> bias_ = {}, inputs_[2] = {};
  Gates<float> gates_[2];
};

// In each step from the last down: `compute`, `record`, `advance`, `receive`. After step 0:
// `finish`.
template <int kPlanes>
class BackwardCells : Cells<-1> {
 public:
  using Walk = Cursor<-1>;

  FASTRNN_DEVICE BackwardCells(const Pass& p, const Walk& cursor, int octet)
      : Cells(p, cursor, octet), row_scale_(row_scale(p, unit_)) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!exists(p, i)) continue;
      mask_[i] = load(p.state_mask, at_state(p, i), p.dtype, 1);
      dh_[i] = p.scratch.carried_h[at_state(p, i)];
      dc_[i] = p.scratch.carried_c[at_state(p, i)];
    }
    fetch(p);
  }

  // Before the first `advance<true>`.
  FASTRNN_DEVICE void start_walking(const Pass& p) { cursor_.look_ahead(p); }

  // The product of the step after this one. A sequence without that step keeps its grad_hn.
  FASTRNN_DEVICE void receive(Packet<float, 2> sums) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!cursor_.last[i].real()) continue;
      dh_[i] = cursor_.last[i].cut() ? 0 : sums.items[i] * row_scale_ * mask_[i];
    }
  }

  // In place of `receive`, where the carried dh is this step's and lacks only one more product.
  FASTRNN_DEVICE void add(Packet<float, 2> sums) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.now[i].real()) dh_[i] += sums.items[i] * row_scale_;
    }
  }

  // Leaves the octet's dz in `chunk`, each column with the scale that fills float16's range, so
  // that gradients of any size keep their precision.
  FASTRNN_DEVICE void compute(const Pass& p, Chunk<kPlanes>& chunk) {
    if (p.each_c) add_grad_cells(p);
    float scales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) differentiate(p, i);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float largest =
          fmaxf(fmaxf(fabsf(dz_[i].i), fabsf(dz_[i].f)), fmaxf(fabsf(dz_[i].g), fabsf(dz_[i].o)));
      scales[i] = scale_for(largest_in_lanes<4, 16>(largest));
    }
    const auto put = [&](int gate, float first, float second) {
      const Pair<kPlanes> pair(first * scales[0], second * scales[1]);
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        chunk.matrices[plane][gate][lane()] = pair.words[plane];
      }
    };
    put(0, dz_[0].i, dz_[1].i);
    put(1, dz_[0].f, dz_[1].f);
    put(2, dz_[0].g, dz_[1].g);
    put(3, dz_[0].o, dz_[1].o);
    if (lane_group() == 0) {
      reinterpret_cast<ColumnScales*>(chunk.scales)[lane_member()] = {inverse_scale(scales[0]),
                                                                      inverse_scale(scales[1])};
    }
  }

  FASTRNN_DEVICE void record(const Pass& p) const {
    with_type(p.dtype, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [input, forget, candidate, output] = dz_[i];
        store_as<T>(cursor_.now[i].real(), p.scratch.grad_gates, at_token(p, i, 0), input, forget,
                    candidate, output);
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
      if (cursor_.now[i].real()) p.scratch.carried_c[at_state(p, i)] = dc_[i];
    }
  }

  FASTRNN_DEVICE void finish(const Pass& p) {
    forget_addresses(p);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!exists(p, i)) continue;
      const float h0 = load(p.h0, at_state(p, i), p.dtype);
      with_type(p.dtype, [&]<class T>(T) { store_old_h<T>(p, i, h0); });
      store_last_state(p, i, dh_[i], dc_[i]);
    }
  }

 private:
  FASTRNN_DEVICE void fetch(const Pass& p) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      gates_[i] = {}, old_c_[i] = 0, grad_h_bits_[i] = 0;  // Frees their registers until now.
      if (!cursor_.now[i].real()) continue;
      gates_[i] = p.gates[at_token(p, i, 0)];
      old_c_[i] = p.old_c[at_token(p, i, 0)];
    }
    const auto fetch_grad_h = [&](const auto* bits) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (cursor_.now[i].real()) grad_h_bits_[i] = bits[at_row(p, cursor_.now[i].row())];
      }
    };
    if (!p.each_h) return;
    if (p.dtype == DType::kFloat32) {
      fetch_grad_h(static_cast<const uint32_t*>(p.each_h));
    } else {
      fetch_grad_h(static_cast<const uint16_t*>(p.each_h));
    }
  }

  // Registers hold only this step's inputs, too late to hide DRAM. The next step's go to L2.
  FASTRNN_DEVICE void prefetch(const Pass& p) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Visit next = cursor_.next[i];
      prefetch_if(next.real(), p.gates + at_token(p, i, 1));
      prefetch_if(next.real(), p.old_c + at_token(p, i, 1));
      const int64_t at = at_row(p, next.row());
      prefetch_if(next.real() && p.each_h, advanced(p.each_h, at, p.dtype));
      if (p.each_c) prefetch_if(next.real(), advanced(p.each_c, at, p.dtype));
    }
  }

  // Rare, so it waits for its loads and takes no registers for a prefetch.
  FASTRNN_DEVICE void add_grad_cells(const Pass& p) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (cursor_.now[i].real()) dc_[i] += load(p.each_c, at_row(p, cursor_.now[i].row()), p.dtype);
    }
  }

  // Written without branches, so that the arithmetic of the two cells interleaves.
  FASTRNN_DEVICE void differentiate(const Pass& p, int i) {
    const Visit visit = cursor_.now[i];
    const Gates<float> gates = as_gates(gates_[i]);
    const float c = next_cell(gates, old_c_[i]), dh = dh_[i] + widen_bits(grad_h_bits_[i], p.dtype);
    float dc = dc_[i];
    h_[i] = hidden_state<DeviceMath>(gates.o, c);
    const Gates<float> dz = cell_backward<DeviceMath>(gates, old_c_[i], c, dh, dc, peepholes_);
    dc_[i] = !visit.real() ? dc_[i] : visit.cut() ? 0 : dc;
    dz_[i] = visit.real() ? dz : Gates<float>{};
  }

  // This step's h is what the step after it started from.
  template <class T>
  FASTRNN_DEVICE void store_old_h(const Pass& p, int i, float h) const {
    const Visit after = cursor_.last[i];
    store_as<T>(after.real() && p.scratch.old_h, p.scratch.old_h, at_token(p, i, -1),
                after.cut() ? 0 : h * mask_[i]);
  }

  float row_scale_;
  float mask_[2] = {}, dh_[2] = {}, dc_[2] = {}, old_c_[2];
  uint32_t grad_h_bits_[2];
  Packet<float, 4> gates_[2];
  Gates<float> dz_[2];
  float h_[2];
};

// A lane's two sums for an octet, out of the strip that holds it and a neighbour.
FASTRNN_DEVICE Packet<float, 2> octet_sums(const Sums& strip, int octet) {
  return reinterpret_cast<const Packet<float, 2>*>(&strip.lanes[lane()])[octet % 2];
}

}  // namespace fastrnn::lstm
