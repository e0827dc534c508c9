// What the kernels that are launched for each step are made of.
//
// A block takes some M tiles for some tiles, as its `Arrangement` says, and streams panels and
// K tiles through shared memory. Its warps then leave their sums there and partition the unit
// groups.
#pragma once

#include "cuda/rnn/backward_cells.cuh"
#include "cuda/rnn/exchange.cuh"
#include "cuda/rnn/forward_cells.cuh"

namespace fastrnn::rnn {

// A block's part of the matmul.
struct BlockTile {
  static constexpr int kThreads = Arrangement::kWarps * kWarpSize;

  Arrangement shape;
  int direction, first_m_tile, first_tile;

  FASTRNN_DEVICE BlockTile(Arrangement shape, int m_tiles, int directions) : shape(shape) {
    const int row_blocks = ceil_div(m_tiles, shape.m_tiles()), job = block_index() / row_blocks;
    direction = job % directions;
    first_m_tile = block_index() % row_blocks * shape.m_tiles();
    first_tile = job / directions * shape.tiles();
  }

  // After the matmul, a warp keeps to one tile.
  FASTRNN_DEVICE int tile() const { return first_tile + warp() % shape.tiles(); }

  // Adds a lane's sums for that tile and one M tile.
  FASTRNN_DEVICE void add_sums(float (&total)[4], int m_tile) const {
    for (int k_split = 0; k_split < shape.k_splits; ++k_split) {
      const int row = k_split * shape.m_tiles() + m_tile - first_m_tile;
      const Packet<float, 4> part =
          shared_memory<Sums>()[row * shape.tiles() + tile() - first_tile].lanes[lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += part.items[i];
    }
  }

  // Those of a unit group that is half an M tile.
  FASTRNN_DEVICE Packet<float, 2> unit_group_sums(int unit_group) const {
    float sums[4] = {};
    add_sums(sums, unit_group / 2);
    return unit_group % 2 ? Packet<float, 2>{sums[2], sums[3]} : Packet<float, 2>{sums[0], sums[1]};
  }
};

FASTRNN_DEVICE bool tile_has_step(const Pass& p, int tile, int step) {
  return tile < p.tiles && p.scratch.sequences[tile * kTile].steps > max(step, 0);
}

// Leaves the block tile's sums in shared memory, as [k_splits, M tiles, tiles], for the tiles that
// have `step`. Their K tiles are `tile_stride` apart in `operand`, and have scales if `kScaled`.
template <bool kScaled, int kHalves>
FASTRNN_DEVICE void multiply(const Pass& p, const BlockTile& block_tile, int step, Matrix matrix,
                             const Panel<kHalves>* panels, const KTile<kHalves>* operand,
                             int64_t tile_stride) {
  constexpr int kStages = Arrangement::kStages;
  constexpr int kMTiles = Arrangement::kMTiles, kTiles = Arrangement::kTiles;
  const Arrangement shape = block_tile.shape;
  const int row = warp() % shape.rows, column = warp() / shape.rows % shape.columns;
  const int k_split = warp() / (shape.rows * shape.columns), k_tiles = matrix.k_tiles;
  const int first_m_tile = block_tile.first_m_tile + row * kMTiles,
            first_tile = block_tile.first_tile + column * kTiles;
  int live_tiles = 0;
#pragma unroll
  for (int t = 0; t < kTiles; ++t) live_tiles += tile_has_step(p, first_tile + t, step);

  // A stage is [k_splits, M tiles] panels and then [k_splits, tiles] K tiles.
  const int panel_bytes = shape.k_splits * shape.m_tiles() * sizeof(Panel<kHalves>);
  const int stage_bytes = panel_bytes + shape.k_splits * shape.tiles() * sizeof(KTile<kHalves>);
  const int staged_m_tile = (k_split * shape.rows + row) * kMTiles;
  const auto staged_panels = [&](int stage) {
    char* start = shared_memory<char>() + stage % kStages * stage_bytes;
    return reinterpret_cast<Panel<kHalves>*>(start) + staged_m_tile;
  };
  const auto staged_k_tiles = [&](int stage) {
    char* start = shared_memory<char>() + stage % kStages * stage_bytes + panel_bytes;
    return reinterpret_cast<KTile<kHalves>*>(start) + (k_split * shape.columns + column) * kTiles;
  };

  // The warps that multiply the same panels or K tiles share the copying of them.
  const auto start_copies = [&](int stage) {
    const int k_tile = stage * shape.k_splits + k_split;
    if (k_tile < k_tiles) {
      for (int s = column; s < kMTiles; s += shape.columns) {
        const bool valid = first_m_tile + s < matrix.m_tiles;
        copy_panel(staged_panels(stage)[s],
                   panels + (valid ? (first_m_tile + s) * int64_t{k_tiles} + k_tile : 0), valid);
      }
      for (int t = row; t < live_tiles; t += shape.rows) {
        const auto* source =
            reinterpret_cast<const Words*>(operand + (first_tile + t) * tile_stride + k_tile);
        auto* target = reinterpret_cast<Words*>(staged_k_tiles(stage) + t);
        constexpr int kCount =
            (kScaled ? sizeof(KTile<kHalves>) : sizeof(operand->matrices)) / sizeof(Words);
#pragma unroll
        for (int i = 0; i < kCount; i += kWarpSize) {
          if (i + lane() < kCount) copy_async(target + i + lane(), source + i + lane());
        }
      }
    }
    commit_copies();
  };

  Packet<float, 4> sums[kMTiles][kTiles] = {};
  for (int stage = 0; stage < kStages - 1; ++stage) start_copies(stage);
#pragma unroll 1
  for (int stage = 0; stage * shape.k_splits < k_tiles; ++stage) {
    wait_for_copies<kStages - 2>();
    sync_block();  // This stage has landed for all, and all have finished the one before.
    start_copies(stage + kStages - 1);
    if (stage * shape.k_splits + k_split >= k_tiles) continue;
    Weights<kHalves> weights[kMTiles];
#pragma unroll
    for (int s = 0; s < kMTiles; ++s) weights[s] = Weights<kHalves>::of(staged_panels(stage)[s]);
    // Tiles that have ended multiply whatever the stage holds, and nobody reads their sums.
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const KTile<kHalves>& k_tile = staged_k_tiles(stage)[t];
      const auto columns = Columns<kHalves>::of(k_tile);
#pragma unroll
      for (int s = 0; s < kMTiles; ++s) {
        if constexpr (kScaled) {
          add_matmul(sums[s][t].items, weights[s], columns, scales_of(k_tile));
        } else {
          add_matmul(sums[s][t].items, weights[s], columns);
        }
      }
    }
  }

  sync_block();  // The sums overwrite the stages.
#pragma unroll
  for (int i = 0; i < kMTiles * kTiles; ++i) {
    const int s = i / kTiles, t = i % kTiles;
    shared_memory<Sums>()[(staged_m_tile + s) * shape.tiles() + column * kTiles + t].lanes[lane()] =
        sums[s][t];
  }
  sync_block();
}

// Calls matmul(), and then run(unit_group, cells) for the block tile's part of `unit_groups`, which
// have `unit_group_rows` rows each. Tiles without `step` do nothing.
template <class Cells, class Params, class Matmul, class Run>
FASTRNN_DEVICE void run_block_tile(const Params& p, const BlockTile& block_tile, int step,
                                   int unit_group_rows, int unit_groups, Matmul matmul, Run run) {
  // A block tile lies within one window of the sort, so its first tile is its longest.
  static_assert(kSortWindow % (Arrangement::kWarps * Arrangement::kTiles * kTile) == 0);
  const bool idle = !tile_has_step(p, block_tile.first_tile, step);

  // A warp's visits load during the last launch, and each unit group's inputs during the unit group
  // before.
  using Walk = typename Cells::Walk;
  const Walk cursor(p, block_tile.direction, min(block_tile.tile(), p.tiles - 1),
                    std::is_same_v<Walk, Cursor<1>> ? max(step, 0) : step);
  wait_for_last_launch();
  if (idle) return;
  matmul();
  const int first = block_tile.first_m_tile * kMTile / unit_group_rows;
  const int end = min(first + block_tile.shape.m_tiles() * kMTile / unit_group_rows, unit_groups);
  const int stride = Arrangement::kWarps / block_tile.shape.tiles();
  int unit_group = first + warp() / block_tile.shape.tiles();
  if (unit_group >= end || !tile_has_step(p, block_tile.tile(), step)) return;
  Cells upcoming(p, cursor, unit_group);
#pragma unroll 1
  for (; unit_group < end; unit_group += stride) {
    Cells cells = upcoming;
    if (unit_group + stride < end) upcoming = Cells(p, cursor, unit_group + stride);
    run(unit_group, cells);
  }
}

// A unit group's cells, which leave h in their tile's `k_tiles`. At step -1 that is h0.
template <int kHalves>
FASTRNN_DEVICE void step_forward(const Pass& p, const BlockTile& block_tile, int step,
                                 int unit_group, ForwardCells<kHalves>& cells,
                                 KTile<kHalves>* k_tiles) {
  if (step < 0) return write_unit_group(k_tiles, unit_group, cells.first_operand(p));
  float sums[2][4] = {};
#pragma unroll
  for (int s = 0; s < 2; ++s) block_tile.add_sums(sums[s], 2 * unit_group + s);
  cells.compute(p, sums);
  write_unit_group(k_tiles, unit_group, cells.operand());
  cells.record(p);
  cells.carry(p);
}

// The same backward, once the cells have their dh. They leave dz, or at step -1 finish.
template <int kHalves>
FASTRNN_DEVICE void step_backward(const Pass& p, int step, int unit_group,
                                  BackwardCells<kHalves>& cells, KTile<kHalves>* k_tiles) {
  if (step < 0) return cells.finish(p);
  cells.compute(p, k_tiles[unit_group]);
  cells.record(p);
  cells.carry(p);
}

}  // namespace fastrnn::rnn
