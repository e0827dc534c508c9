// The per-step kernel, for any size: one launch multiplies and computes the cells of one step, in
// both directions. Operands pass from one launch to the next through global memory.
#include "cuda/rnn/patch.cuh"

namespace fastrnn::lstm {
namespace {

// Both passes run once more at step -1: forward to send h0, backward to receive its gradient.
struct StepPass : Pass {
  int step;
};

// A tile's chunks, as step `step` writes them.
template <int kPlanes>
FASTRNN_DEVICE Chunk<kPlanes>* operand_of(const Pass& p, int step, int direction, int tile) {
  const int64_t index = int64_t{(step & 1) * p.directions + direction} * p.tiles + tile;
  return reinterpret_cast<Chunk<kPlanes>*>(p.scratch.exchange) + index * p.matrix.chunks;
}

template <int kPlanes>
FASTRNN_DEVICE void run_cells(const StepPass& p, const Patch& patch, int octet,
                              ForwardCells<kPlanes>& cells) {
  Chunk<kPlanes>* operand = operand_of<kPlanes>(p, p.step, patch.direction, patch.tile());
  step_forward(p, patch, p.step, octet, cells, operand);
}

template <int kPlanes>
FASTRNN_DEVICE void run_cells(const StepPass& p, const Patch& patch, int octet,
                              BackwardCells<kPlanes>& cells) {
  cells.receive(patch.octet_sums(octet));
  Chunk<kPlanes>* operand = operand_of<kPlanes>(p, p.step, patch.direction, patch.tile());
  step_backward(p, p.step, octet, cells, operand);
}

template <int kPlanes, bool kBackward>
__global__ void __launch_bounds__(Patch::kThreads, kPlanes == 1 ? 2 : 1)
    lstm_step(const __grid_constant__ StepPass p) {
  using Cells = std::conditional_t<kBackward, BackwardCells<kPlanes>, ForwardCells<kPlanes>>;
  const Arrangement shape = p.plan.arrangement;
  const int chunks = p.matrix.chunks;
  const Patch patch(shape, p.matrix.launched_strips(kBackward), p.directions);
  run_patch<Cells>(
      p, patch, p.step, kBackward ? kOctet : kGates * kOctet,
      kBackward ? chunks : kOctetsPerChunk * chunks,
      [&] {
        if (kBackward ? !tile_has_step(p, patch.first_tile, p.step + 1) : p.step < 0) return;
        const auto* panels = reinterpret_cast<const Panel<kPlanes>*>(p.scratch.panels) +
                             int64_t{patch.direction} * p.matrix.strips * chunks;
        multiply<kBackward>(p, patch, p.step + kBackward, p.matrix, panels,
                            operand_of<kPlanes>(p, p.step + 1, patch.direction, 0), chunks);
      },
      [&](int octet, Cells& cells) { run_cells(p, patch, octet, cells); });
}

}  // namespace

void run_steps(const Pass& pass, const Stream& stream) {
  const bool strict = pass.planes == 2;
  const auto kernel = pass.backward ? (strict ? lstm_step<2, true> : lstm_step<1, true>)
                                    : (strict ? lstm_step<2, false> : lstm_step<1, false>);
  Grid grid = pass.problem().step().grid(pass.plan.arrangement);
  const int steps = std::min<int64_t>(pass.span, pass.steps - pass.first_step);
  for (int i = 0; i <= steps; ++i) {
    grid.overlaps = i > 0;
    launch(kernel, stream, grid, StepPass{pass, pass.backward ? steps - 1 - i : i - 1});
  }
}

}  // namespace fastrnn::lstm
