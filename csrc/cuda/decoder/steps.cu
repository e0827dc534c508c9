// The attentional decoder's four products with what follows each, and the loop over its steps.
//
// As in the LSTM, a lane owns one unit for two sentences, and both passes run once more at step -1:
// forward to send h0, backward to receive its gradient.
#include <utility>

#include "cuda/decoder/decoder.cuh"
#include "cuda/rnn/patch.cuh"

namespace fastrnn::decoder {
namespace {

// Turns u into y and o. The operand that the next step multiplies is o without dropout's scale.
template <int kPlanes>
class Outputs : Cells<1> {
 public:
  using Walk = Cursor<1>;

  FASTRNN_DEVICE Outputs(const DecoderPass& p, const Walk& cursor, int octet)
      : Cells(p, cursor, octet), row_scale_(p.combine.row_scales[unit_]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!cursor_.now[i].real()) continue;
      context_[i] = p.context[at_state(p, i)];
      kept_[i] = p.keep ? p.keep[at_token(p, i, 0)] : 1;
    }
  }

  FASTRNN_DEVICE Pair<kPlanes> compute(const DecoderPass& p, Packet<float, 2> sums) const {
    const float unit_scale = scale_for(1);
    float fed[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!cursor_.now[i].real()) continue;
      const float product = sums.items[i] * inverse_scale(unit_scale) * row_scale_;
      const float y = DeviceMath::tanh(context_[i] + product), spared = y * (kept_[i] != 0);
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

  FASTRNN_DEVICE OutputGradients(const DecoderPass& p, const Walk& cursor, int octet)
      : Cells(p, cursor, octet) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      row_scales_[i] = p.recurrent.row_scales[(2 * octet + i) * kOctet + lane_group()];
      if (!cursor_.now[i].real()) continue;
      const int64_t at = at_token(p, i, 0);
      gates_[i] = p.gates[at];
      old_c_[i] = p.old_c[at];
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
      const Gates<float> gates = as_gates(gates_[i]);
      store(p.h, at, p.dtype, hidden_state<DeviceMath>(gates.o, next_cell(gates, old_c_[i])));
      if (p.step == 0) store(p.old_o, at, p.dtype, 0);
      if (after.real()) store(p.old_o, at_token(p, i, -1), p.dtype, y_[i] * factor);
    }
  }

 private:
  Packet<float, 4> gates_[2] = {};
  float row_scales_[2], old_c_[2] = {}, y_[2] = {};
  uint32_t grad_bits_[2] = {}, kept_[2] = {};
};

// `product` times the chunks from `first` on that step `from` wrote, for the tiles that had it, and
// then run(patch, octet, cells) for `octets` octets.
template <class Cells, bool kScaled, int kPlanes, class Run>
FASTRNN_DEVICE void run_product(const DecoderPass& p, const Product& product, int from, int first,
                                int octets, Run run) {
  const Patch patch(product.shape, product.work.matrix.strips, 1);
  run_patch<Cells>(
      p, patch, p.step, product.work.octet_rows, octets,
      [&] {
        const int step = max(p.step, from);
        if (step < 0 || !tile_has_step(p, patch.first_tile, step)) return;
        multiply<kScaled>(p, patch, step, product.work.matrix,
                          reinterpret_cast<const Panel<kPlanes>*>(product.panels),
                          p.chunks_of<kPlanes>(from, 0) + first, p.tile_chunks);
      },
      [&](int octet, Cells& cells) { run(patch, octet, cells); });
}

template <int kPlanes>
__global__ void __launch_bounds__(Patch::kThreads, 3 - kPlanes)
    decoder_step_cell(const __grid_constant__ DecoderPass p) {
  run_product<ForwardCells<kPlanes>, false, kPlanes>(
      p, p.recurrent, p.step - 1, 0, kOctetsPerChunk * p.chunks,
      [&](const Patch& patch, int octet, auto& cells) {
        Chunk<kPlanes>* chunks = p.chunks_of<kPlanes>(p.step, patch.tile());
        step_forward(p, patch, p.step, octet, cells, chunks);
        if (p.step < 0) write_octet(chunks + p.chunks, octet, Pair<kPlanes>(0, 0));
      });
}

template <int kPlanes>
__global__ void __launch_bounds__(Patch::kThreads, 3 - kPlanes)
    decoder_step_combine(const __grid_constant__ DecoderPass p) {
  run_product<Outputs<kPlanes>, false, kPlanes>(
      p, p.combine, p.step, 0, kOctetsPerChunk * p.chunks,
      [&](const Patch& patch, int octet, const auto& outputs) {
        write_octet(p.chunks_of<kPlanes>(p.step, patch.tile()) + p.chunks, octet,
                    outputs.compute(p, patch.octet_sums(octet)));
      });
}

template <int kPlanes>
__global__ void __launch_bounds__(Patch::kThreads, 3 - kPlanes)
    decoder_step_feed_back(const __grid_constant__ DecoderPass p) {
  run_product<OutputGradients, true, kPlanes>(
      p, p.recurrent, p.step + 1, 0, p.octets,
      [&](const Patch& patch, int octet, const auto& gradients) {
        float sums[4] = {};
        patch.add_sums(sums, octet);
        gradients.compute(p, sums);
      });
}

template <int kPlanes>
__global__ void __launch_bounds__(Patch::kThreads, 3 - kPlanes)
    decoder_step_cell_back(const __grid_constant__ DecoderPass p) {
  run_product<BackwardCells<kPlanes>, true, kPlanes>(
      p, p.combine, p.step, p.octets, p.octets, [&](const Patch& patch, int octet, auto& cells) {
        cells.add(patch.octet_sums(octet));
        step_backward(p, p.step, octet, cells, p.chunks_of<kPlanes>(p.step, patch.tile()));
      });
}

template <int kPlanes>
void loop(DecoderPass& p, const Stream& stream) {
  bool started = false;
  const auto run = [&](void (*kernel)(DecoderPass), const Product& product) {
    Grid grid = product.work.grid(product.shape);
    grid.overlaps = std::exchange(started, true);
    launch(kernel, stream, grid, p);
  };
  if (p.backward) {
    for (p.step = p.steps - 1; p.step >= -1; --p.step) {
      run(decoder_step_feed_back<kPlanes>, p.recurrent);
      if (p.step >= 0) attend(p, stream);
      run(decoder_step_cell_back<kPlanes>, p.combine);
    }
    return;
  }
  for (p.step = -1; p.step < p.steps; ++p.step) {
    run(decoder_step_cell<kPlanes>, p.recurrent);
    if (p.step < 0) continue;
    attend(p, stream);
    run(decoder_step_combine<kPlanes>, p.combine);
  }
}

}  // namespace

void recur(DecoderPass pass, const Stream& stream) {
  pass.planes == 2 ? loop<2>(pass, stream) : loop<1>(pass, stream);
}

}  // namespace fastrnn::decoder
