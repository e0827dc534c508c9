// The per-step kernel, for any size: one launch multiplies and computes the cells of one step, in
// both directions. Operands pass from one launch to the next through global memory.
#include "cuda/rnn/block_tile.cuh"

namespace fastrnn::rnn {
namespace {

// Both passes run once more at step -1: forward to send h0, backward to receive its gradient.
struct StepPass : Pass {
  int step;
};

// A tile's K tiles, as step `step` writes them.
template <int kHalves>
FASTRNN_DEVICE KTile<kHalves>* operand_of(const Pass& p, int step, int direction, int tile) {
  const int64_t index = int64_t{(step & 1) * p.directions + direction} * p.tiles + tile;
  return reinterpret_cast<KTile<kHalves>*>(p.scratch.exchange) + index * p.matrix.k_tiles;
}

template <int kHalves>
FASTRNN_DEVICE void run_cells(const StepPass& p, const BlockTile& block_tile, int unit_group,
                              ForwardCells<kHalves>& cells) {
  KTile<kHalves>* operand = operand_of<kHalves>(p, p.step, block_tile.direction, block_tile.tile());
  step_forward(p, block_tile, p.step, unit_group, cells, operand);
}

template <int kHalves>
FASTRNN_DEVICE void run_cells(const StepPass& p, const BlockTile& block_tile, int unit_group,
                              BackwardCells<kHalves>& cells) {
  cells.receive(block_tile.unit_group_sums(unit_group));
  KTile<kHalves>* operand = operand_of<kHalves>(p, p.step, block_tile.direction, block_tile.tile());
  step_backward(p, p.step, unit_group, cells, operand);
}

template <int kHalves, bool kBackward>
__global__ void __launch_bounds__(BlockTile::kThreads, kHalves == 1 ? 2 : 1)
    rnn_step(const __grid_constant__ StepPass p) {
  using Cells = std::conditional_t<kBackward, BackwardCells<kHalves>, ForwardCells<kHalves>>;
  const Arrangement shape = p.plan.arrangement;
  const int k_tiles = p.matrix.k_tiles;
  const BlockTile block_tile(shape, p.matrix.launched_m_tiles(kBackward), p.directions);
  run_block_tile<Cells>(
      p, block_tile, p.step, kBackward ? kUnitGroup : kSlots * kUnitGroup,
      kBackward ? k_tiles : kUnitGroupsPerKTile * k_tiles,
      [&] {
        if (kBackward ? !tile_has_step(p, block_tile.first_tile, p.step + 1) : p.step < 0) return;
        const auto* panels = reinterpret_cast<const Panel<kHalves>*>(p.scratch.panels) +
                             int64_t{block_tile.direction} * p.matrix.m_tiles * k_tiles;
        multiply<kBackward>(p, block_tile, p.step + kBackward, p.matrix, panels,
                            operand_of<kHalves>(p, p.step + 1, block_tile.direction, 0), k_tiles);
      },
      [&](int unit_group, Cells& cells) { run_cells(p, block_tile, unit_group, cells); });
}

}  // namespace

void run_steps(const Pass& pass, const Stream& stream) {
  const bool strict = pass.halves == 2;
  const auto kernel = pass.backward ? (strict ? rnn_step<2, true> : rnn_step<1, true>)
                                    : (strict ? rnn_step<2, false> : rnn_step<1, false>);
  Grid grid = pass.problem().step().grid(pass.plan.arrangement);
  const int steps = std::min<int64_t>(pass.span, pass.steps - pass.first_step);
  for (int i = 0; i <= steps; ++i) {
    grid.overlaps = i > 0;
    launch(kernel, stream, grid, StepPass{pass, pass.backward ? steps - 1 - i : i - 1});
  }
}

}  // namespace fastrnn::rnn
