// What the kernels that are launched for each step are made of.
//
// A block takes some strips for some tiles, as its `Arrangement` says, and streams panels and
// chunks through shared memory. Its warps then leave their sums there and share out the octets.
#pragma once

#include "cuda/rnn/cells.cuh"
#include "cuda/rnn/exchange.cuh"

namespace fastrnn::lstm {

// A block's part of the product.
struct Patch {
  static constexpr int kThreads = Arrangement::kWarps * kWarpSize;

  Arrangement shape;
  int direction, first_strip, first_tile;

  FASTRNN_DEVICE Patch(Arrangement shape, int strips, int directions) : shape(shape) {
    const int row_blocks = ceil_div(strips, shape.strips()), job = block_index() / row_blocks;
    direction = job % directions;
    first_strip = block_index() % row_blocks * shape.strips();
    first_tile = job / directions * shape.tiles();
  }

  // After the product, a warp keeps to one tile.
  FASTRNN_DEVICE int tile() const { return first_tile + warp() % shape.tiles(); }

  // Adds a lane's sums for that tile and one strip.
  FASTRNN_DEVICE void add_sums(float (&total)[4], int strip) const {
    for (int layer = 0; layer < shape.depth; ++layer) {
      const int row = layer * shape.strips() + strip - first_strip;
      const Packet<float, 4> part =
          shared_memory<Sums>()[row * shape.tiles() + tile() - first_tile].lanes[lane()];
#pragma unroll
      for (int i = 0; i < 4; ++i) total[i] += part.items[i];
    }
  }

  // Those of an octet that is half a strip.
  FASTRNN_DEVICE Packet<float, 2> octet_sums(int octet) const {
    float sums[4] = {};
    add_sums(sums, octet / 2);
    return octet % 2 ? Packet<float, 2>{sums[2], sums[3]} : Packet<float, 2>{sums[0], sums[1]};
  }
};

FASTRNN_DEVICE bool tile_has_step(const Pass& p, int tile, int step) {
  return tile < p.tiles && p.scratch.sequences[tile * kTile].steps > max(step, 0);
}

// Leaves the patch's sums in shared memory, as [depth, strips, tiles], for the tiles that have
// `step`. Their chunks are `tile_stride` apart in `operand`, and have scales if `kScaled`.
template <bool kScaled, int kPlanes>
FASTRNN_DEVICE void multiply(const Pass& p, const Patch& patch, int step, Matrix matrix,
                             const Panel<kPlanes>* panels, const Chunk<kPlanes>* operand,
                             int64_t tile_stride) {
  constexpr int kStages = Arrangement::kStages;
  constexpr int kStrips = Arrangement::kStrips, kTiles = Arrangement::kTiles;
  const Arrangement shape = patch.shape;
  const int row = warp() % shape.rows, column = warp() / shape.rows % shape.columns;
  const int layer = warp() / (shape.rows * shape.columns), chunks = matrix.chunks;
  const int first_strip = patch.first_strip + row * kStrips,
            first_tile = patch.first_tile + column * kTiles;
  int live_tiles = 0;
#pragma unroll
  for (int t = 0; t < kTiles; ++t) live_tiles += tile_has_step(p, first_tile + t, step);

  // A stage is [depth, strips] panels and then [depth, tiles] chunks.
  const int panel_bytes = shape.depth * shape.strips() * sizeof(Panel<kPlanes>);
  const int stage_bytes = panel_bytes + shape.depth * shape.tiles() * sizeof(Chunk<kPlanes>);
  const int strip_slot = (layer * shape.rows + row) * kStrips;
  const auto staged_panels = [&](int stage) {
    char* start = shared_memory<char>() + stage % kStages * stage_bytes;
    return reinterpret_cast<Panel<kPlanes>*>(start) + strip_slot;
  };
  const auto staged_chunks = [&](int stage) {
    char* start = shared_memory<char>() + stage % kStages * stage_bytes + panel_bytes;
    return reinterpret_cast<Chunk<kPlanes>*>(start) + (layer * shape.columns + column) * kTiles;
  };

  // The warps that multiply the same panels or chunks share the copying of them.
  const auto start_copies = [&](int stage) {
    const int chunk = stage * shape.depth + layer;
    if (chunk < chunks) {
      for (int s = column; s < kStrips; s += shape.columns) {
        const bool valid = first_strip + s < matrix.strips;
        copy_panel(staged_panels(stage)[s],
                   panels + (valid ? (first_strip + s) * int64_t{chunks} + chunk : 0), valid);
      }
      for (int t = row; t < live_tiles; t += shape.rows) {
        const auto* source =
            reinterpret_cast<const Words*>(operand + (first_tile + t) * tile_stride + chunk);
        auto* target = reinterpret_cast<Words*>(staged_chunks(stage) + t);
        constexpr int kCount =
            (kScaled ? sizeof(Chunk<kPlanes>) : sizeof(operand->matrices)) / sizeof(Words);
#pragma unroll
        for (int i = 0; i < kCount; i += kWarpSize) {
          if (i + lane() < kCount) copy_async(target + i + lane(), source + i + lane());
        }
      }
    }
    commit_copies();
  };

  Packet<float, 4> sums[kStrips][kTiles] = {};
  for (int stage = 0; stage < kStages - 1; ++stage) start_copies(stage);
#pragma unroll 1
  for (int stage = 0; stage * shape.depth < chunks; ++stage) {
    wait_for_copies<kStages - 2>();
    sync_block();  // This stage has landed for all, and all have finished the one before.
    start_copies(stage + kStages - 1);
    if (stage * shape.depth + layer >= chunks) continue;
    Weights<kPlanes> weights[kStrips];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) weights[s] = Weights<kPlanes>::of(staged_panels(stage)[s]);
    // Tiles that have ended multiply whatever the stage holds, and nobody reads their sums.
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const Chunk<kPlanes>& chunk = staged_chunks(stage)[t];
      const auto columns = Columns<kPlanes>::of(chunk);
#pragma unroll
      for (int s = 0; s < kStrips; ++s) {
        if constexpr (kScaled) {
          add_product(sums[s][t].items, weights[s], columns, scales_of(chunk));
        } else {
          add_product(sums[s][t].items, weights[s], columns);
        }
      }
    }
  }

  sync_block();  // The sums overwrite the stages.
#pragma unroll
  for (int i = 0; i < kStrips * kTiles; ++i) {
    const int s = i / kTiles, t = i % kTiles;
    shared_memory<Sums>()[(strip_slot + s) * shape.tiles() + column * kTiles + t].lanes[lane()] =
        sums[s][t];
  }
  sync_block();
}

// Calls product(), and then run(octet, cells) for the patch's share of `octets`, which have
// `octet_rows` rows each. Tiles without `step` do nothing.
template <class Cells, class Params, class Product, class Run>
FASTRNN_DEVICE void run_patch(const Params& p, const Patch& patch, int step, int octet_rows,
                              int octets, Product product, Run run) {
  // A patch lies within one window of the sort, so its first tile is its longest.
  static_assert(kSortWindow % (Arrangement::kWarps * Arrangement::kTiles * kTile) == 0);
  const bool idle = !tile_has_step(p, patch.first_tile, step);

  // A warp's visits load during the last launch, and each octet's inputs during the octet before.
  using Walk = typename Cells::Walk;
  const Walk cursor(p, patch.direction, min(patch.tile(), p.tiles - 1),
                    std::is_same_v<Walk, Cursor<1>> ? max(step, 0) : step);
  wait_for_last_launch();
  if (idle) return;
  product();
  const int first = patch.first_strip * kStripRows / octet_rows;
  const int end = min(first + patch.shape.strips() * kStripRows / octet_rows, octets);
  const int stride = Arrangement::kWarps / patch.shape.tiles();
  int octet = first + warp() / patch.shape.tiles();
  if (octet >= end || !tile_has_step(p, patch.tile(), step)) return;
  Cells upcoming(p, cursor, octet);
#pragma unroll 1
  for (; octet < end; octet += stride) {
    Cells cells = upcoming;
    if (octet + stride < end) upcoming = Cells(p, cursor, octet + stride);
    run(octet, cells);
  }
}

// An octet's cells, which leave h in their tile's `chunks`. At step -1 that is h0.
template <int kPlanes>
FASTRNN_DEVICE void step_forward(const Pass& p, const Patch& patch, int step, int octet,
                                 ForwardCells<kPlanes>& cells, Chunk<kPlanes>* chunks) {
  if (step < 0) return write_octet(chunks, octet, cells.first_operand(p));
  float sums[2][4] = {};
#pragma unroll
  for (int s = 0; s < 2; ++s) patch.add_sums(sums[s], 2 * octet + s);
  cells.compute(p, sums);
  write_octet(chunks, octet, cells.operand());
  cells.record(p);
  cells.carry(p);
}

// The same backward, once the cells have their dh. They leave dz, or at step -1 finish.
template <int kPlanes>
FASTRNN_DEVICE void step_backward(const Pass& p, int step, int octet, BackwardCells<kPlanes>& cells,
                                  Chunk<kPlanes>* chunks) {
  if (step < 0) return cells.finish(p);
  cells.compute(p, chunks[octet]);
  cells.record(p);
  cells.carry(p);
}

}  // namespace fastrnn::lstm
