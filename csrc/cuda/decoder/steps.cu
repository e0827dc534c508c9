// The attentional decoder's four matmuls with what follows each, and the loop over its steps.
//
// As in the LSTM, a lane owns one unit for two sentences, and both passes run once more at step -1:
// forward to send h0, backward to receive its gradient.
#include <utility>

#include "cuda/decoder/decoder.cuh"
#include "cuda/rnn/block_tile.cuh"

namespace fastrnn::decoder {
namespace {

// Turns u into y and o. The operand that the next step multiplies is o without dropout's scale.
template <int kHalves>
class Outputs : Cells<1> {
 public:
  using Walk = Cursor<1>;

  FASTRNN_DEVICE Outputs(const DecoderPass& p, const Walk& cursor, int unit_group)
      : Cells(p, cursor, unit_group), row_scale_(p.combine.row_scales[unit_]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!cursor_.now[i].real()) continue;
      context_[i] = p.context[at_state(p, i)];
      kept_[i] = p.keep ? p.keep[at_token(p, i, 0)] : 1;
    }
  }

  FASTRNN_DEVICE Pair<kHalves> compute(const DecoderPass& p, Packet<float, 2> sums) const {
    const float unit_scale = scale_for(1);
    float fed[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!cursor_.now[i].real()) continue;
      const float matmul = sums.items[i] * inverse_scale(unit_scale) * row_scale_;
      const float y = DeviceMath::tanh(context_[i] + matmul), spared = y * (kept_[i] != 0);
      if (p.y) p.y[at_token(p, i, 0)] = y;
      store(p.out, at_token(p, i, 0), p.dtype, spared * p.keep_scale);
      fed[i] = spared * unit_scale;
    }
    return {fed[0], fed[1]};
  }

 private:
  float row_scale_, context_[2] = {};
  uint32_t kept_[2] = {};
};

// Turns the gradient of o into du, and carries dh. It also writes h and o again.
class OutputGradients : Cells<-1> {
 public:
  using Walk = Cursor<-1>;

  FASTRNN_DEVICE OutputGradients(const DecoderPass& p, const Walk& cursor, int unit_group)
      : Cells(p, cursor, unit_group) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      row_scales_[i] = p.recurrent.row_scales[(2 * unit_group + i) * kUnitGroup + quad()];
      if (!cursor_.now[i].real()) continue;
      const int64_t at = at_token(p, i, 0);
      gates_[i] = p.slots[at];
      old_c_[i] = p.old_state[at];
      y_[i] = p.y[at];
      grad_bits_[i] = load_bits(p.out, at, p.dtype);
      kept_[i] = p.keep ? p.keep[at] : 1;
    }
  }

  // `sums` are the two do and then the two dh, for sentences that have the step after this one.
  FASTRNN_DEVICE void compute(const DecoderPass& p, const float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Visit after = cursor_.last[i];
      if (after.real()) p.scratch.carried_h[at_state(p, i)] = sums[2 + i] * row_scales_[1];
      if (!cursor_.now[i].real()) continue;
      const int64_t at = at_token(p, i, 0);
      const float factor = kept_[i] ? p.keep_scale : 0;
      const float grad =
          widen_bits(grad_bits_[i], p.dtype) + (after.real() ? sums[i] * row_scales_[0] : 0);
      store(p.grad_u, at, p.dtype, grad * factor * (1 - y_[i] * y_[i]));
      const Slots<float, kSlots> gates = as_slots(gates_[i]);
      const float c = LstmCell::next_state(gates, old_c_[i]);
      store(p.h, at, p.dtype, LstmCell::output<DeviceMath>(gates[kSlots - 1], c));
      if (p.step == 0) store(p.old_o, at, p.dtype, 0);
      if (after.real()) store(p.old_o, at_token(p, i, -1), p.dtype, y_[i] * factor);
    }
  }

 private:
  Packet<float, 4> gates_[2] = {};
  float row_scales_[2], old_c_[2] = {}, y_[2] = {};
  uint32_t grad_bits_[2] = {}, kept_[2] = {};
};

// `matmul` times the K tiles from `first` on that step `from` wrote, for the tiles that had it, and
// then run(block_tile, unit_group, cells) for each of `unit_groups`.
template <class Cells, bool kScaled, int kHalves, class Run>
FASTRNN_DEVICE void run_matmul(const DecoderPass& p, const Matmul& matmul, int from, int first,
                               int unit_groups, Run run) {
  const BlockTile block_tile(matmul.shape, matmul.work.matrix.m_tiles, 1);
  run_block_tile<Cells>(
      p, block_tile, p.step, matmul.work.unit_group_rows, unit_groups,
      [&] {
        const int step = max(p.step, from);
        if (step < 0 || !tile_has_step(p, block_tile.first_tile, step)) return;
        multiply<kScaled>(p, block_tile, step, matmul.work.matrix,
                          reinterpret_cast<const Panel<kHalves>*>(matmul.panels),
                          p.k_tiles_of<kHalves>(from, 0) + first, p.run_k_tiles);
      },
      [&](int unit_group, Cells& cells) { run(block_tile, unit_group, cells); });
}

template <int kHalves>
__global__ void __launch_bounds__(BlockTile::kThreads, 3 - kHalves)
    decoder_step_cell(const __grid_constant__ DecoderPass p) {
  run_matmul<ForwardCells<kHalves>, false, kHalves>(
      p, p.recurrent, p.step - 1, 0, kUnitGroupsPerKTile * p.k_tiles,
      [&](const BlockTile& block_tile, int unit_group, auto& cells) {
        KTile<kHalves>* k_tiles = p.k_tiles_of<kHalves>(p.step, block_tile.tile());
        step_forward(p, block_tile, p.step, unit_group, cells, k_tiles);
        if (p.step < 0) write_unit_group(k_tiles + p.k_tiles, unit_group, Pair<kHalves>(0, 0));
      });
}

template <int kHalves>
__global__ void __launch_bounds__(BlockTile::kThreads, 3 - kHalves)
    decoder_step_combine(const __grid_constant__ DecoderPass p) {
  run_matmul<Outputs<kHalves>, false, kHalves>(
      p, p.combine, p.step, 0, kUnitGroupsPerKTile * p.k_tiles,
      [&](const BlockTile& block_tile, int unit_group, const auto& outputs) {
        write_unit_group(p.k_tiles_of<kHalves>(p.step, block_tile.tile()) + p.k_tiles, unit_group,
                         outputs.compute(p, block_tile.unit_group_sums(unit_group)));
      });
}

template <int kHalves>
__global__ void __launch_bounds__(BlockTile::kThreads, 3 - kHalves)
    decoder_step_feed_back(const __grid_constant__ DecoderPass p) {
  run_matmul<OutputGradients, true, kHalves>(
      p, p.recurrent, p.step + 1, 0, p.unit_groups,
      [&](const BlockTile& block_tile, int unit_group, const auto& gradients) {
        float sums[4] = {};
        block_tile.add_sums(sums, unit_group);
        gradients.compute(p, sums);
      });
}

template <int kHalves>
__global__ void __launch_bounds__(BlockTile::kThreads, 3 - kHalves)
    decoder_step_cell_back(const __grid_constant__ DecoderPass p) {
  run_matmul<BackwardCells<kHalves>, true, kHalves>(
      p, p.combine, p.step, p.unit_groups, p.unit_groups,
      [&](const BlockTile& block_tile, int unit_group, auto& cells) {
        cells.add(block_tile.unit_group_sums(unit_group));
        step_backward(p, p.step, unit_group, cells,
                      p.k_tiles_of<kHalves>(p.step, block_tile.tile()));
      });
}

template <int kHalves>
void loop(DecoderPass& p, const Stream& stream) {
  bool started = false;
  const auto run = [&](void (*kernel)(DecoderPass), const Matmul& matmul) {
    Grid grid = matmul.work.grid(matmul.shape);
    grid.overlaps = std::exchange(started, true);
    launch(kernel, stream, grid, p);
  };
  if (p.backward) {
    for (p.step = p.steps - 1; p.step >= -1; --p.step) {
      run(decoder_step_feed_back<kHalves>, p.recurrent);
      if (p.step >= 0) attend(p, stream);
      run(decoder_step_cell_back<kHalves>, p.combine);
    }
    return;
  }
  for (p.step = -1; p.step < p.steps; ++p.step) {
    run(decoder_step_cell<kHalves>, p.recurrent);
    if (p.step < 0) continue;
    attend(p, stream);
    run(decoder_step_combine<kHalves>, p.combine);
  }
}

}  // namespace

void recur(DecoderPass pass, const Stream& stream) {
  pass.halves == 2 ? loop<2>(pass, stream) : loop<1>(pass, stream);
}

}  // namespace fastrnn::decoder
