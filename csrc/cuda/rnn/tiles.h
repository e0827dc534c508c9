// How the recurrent matmul is tiled, and what the pieces take in shared memory.
//
// Both passes multiply a matrix of weights by one column for each sequence:
//
//   forward:   z [4H] += w_hh [4H, H] h [H]        backward:   dh [H] = w_hh^T [H, 4H] dz [4H]
//
// Columns come in *tiles* of 8 sequences, rows in *M tiles* of 16, and K in *K tiles* of 32. A warp
// owns the cells of a *unit group* of 8 hidden units, for one tile. Its 32 slots are two M tiles
// forward, and one K tile backward.
//
// Operands are float16, scaled by powers of two. Strict float32 has two *halves*: the high one is
// the value rounded to float16, and the low one is what that left over.
#pragma once

#include <algorithm>

#include "common/dtype.h"
#include "cuda/rnn/slots.h"
#include "cuda/runtime/launch.h"

namespace fastrnn::rnn {

constexpr int kTile = 8, kUnitGroup = 8, kMTile = 16, kKTile = 32;
constexpr int kUnitGroupsPerKTile = kKTile / kUnitGroup;

// Sequences are sorted by length among this many neighbours. That evens out a tile nearly as well
// as a full sort would, in linear time and one launch.
constexpr int kSortWindow = 256;

constexpr int halves_for(DType dtype, bool tf32) {
  return dtype == DType::kFloat32 && !tf32 ? 2 : 1;
}

// An M tile by a K tile of weights, as the lanes of two `mma` hold it.
template <int kHalves>
struct Panel {
  Words fragments[kHalves][2][kWarpSize];
};

// A K tile by a tile of h or dz, in four 8 x 8 matrices of a row for each unit. Word `lane` of a
// matrix holds the two cells of that lane. Only dz has `scales`, which undo those of its columns.
template <int kHalves>
struct alignas(16) KTile {
  uint32_t matrices[kHalves][4][kWarpSize];
  float scales[kTile];
};

// An M tile by a tile of results, as the lanes of an `mma` hold it.
struct Sums {
  Packet<float, 4> lanes[kWarpSize];
};

FASTRNN_INLINE constexpr int64_t panel_bytes(int halves) {
  return halves == 1 ? sizeof(Panel<1>) : sizeof(Panel<2>);
}
constexpr int64_t k_tile_bytes(int halves) {
  return halves == 1 ? sizeof(KTile<1>) : sizeof(KTile<2>);
}

// One direction's recurrent weights, as [M tiles, K tiles] panels.
struct Matrix {
  int m_tiles, k_tiles;

  FASTRNN_INLINE static constexpr Matrix of(int hidden, bool backward) {
    const int unit_groups = ceil_div(hidden, kUnitGroup);
    return backward ? Matrix{int(ceil_div(unit_groups, 2)), unit_groups}
                    : Matrix{2 * unit_groups, int(ceil_div(unit_groups, kUnitGroupsPerKTile))};
  }

  // Forward, the per-step kernel fills whole K tiles of h, whose unused end must be zeros.
  FASTRNN_INLINE constexpr int launched_m_tiles(bool backward) const {
    return backward ? m_tiles : 2 * kUnitGroupsPerKTile * k_tiles;
  }
};

// In the order of VARIANTS in kernels/rnn.py.
enum class Variant { kAny, kStep, kBlock, kCluster, kGroup };

// The blocks that keep one direction's weights on chip and take their tiles through all steps.
//
// A group may have two tiles, each with half of a block's warps for its cells. Every warp
// multiplies both, so that weights in shared memory are read half as often, and twice as many fit
// in registers.
struct Team {
  Variant variant;
  int halves;
  int warps;  // In a block, each with a unit group of one tile.
  int blocks;
  int tiles = 1;

  // A lone block's kernel is built for at most this many warps.
  FASTRNN_INLINE constexpr int warp_limit() const { return warps <= 8 ? 8 : 16; }

  // How many panels a warp keeps in registers: as many as leave it enough for everything else,
  // out of 255, or of 128 in a block of 16 warps. The rest are *spilled* to shared memory.
  FASTRNN_INLINE constexpr int held_panels(bool backward) const {
    if (variant == Variant::kBlock) return warp_limit() == 8 || backward ? 4 : 6;
    return halves == 1 ? 16 : backward ? 8 : 6;
  }

  FASTRNN_INLINE constexpr int block_unit_groups() const { return warps / tiles; }

  // Forward, the K tiles of each tile that a warp multiplies: every `tiles`th.
  FASTRNN_INLINE constexpr int warp_k_tiles() const {
    if (variant == Variant::kBlock) return warp_limit() / kUnitGroupsPerKTile;
    const int needed = ceil_div(block_unit_groups() * blocks, kUnitGroupsPerKTile * tiles);
    const int held = held_panels(false) / 2;
    return needed > held ? needed : held;
  }

  // The K tiles of h, the tiles taking turns, or of dz that a block holds.
  FASTRNN_INLINE constexpr int k_tiles(bool backward) const {
    if (!backward) return warp_k_tiles() * tiles * tiles;
    return variant == Variant::kBlock ? warp_limit() : warps;
  }

  // How many partial sums make up a dh. A lone block has two warps for each M tile.
  FASTRNN_INLINE constexpr int sources() const { return variant == Variant::kBlock ? 2 : blocks; }

  // The M tiles that a warp multiplies backward, at most.
  FASTRNN_INLINE constexpr int backward_m_tiles() const { return ceil_div(blocks, 2 * tiles); }

  FASTRNN_INLINE constexpr int spilled_panels(bool backward) const {
    const int panels = backward && variant != Variant::kBlock
                           ? backward_m_tiles() * block_unit_groups()
                           : 2 * warp_k_tiles();
    return panels > held_panels(backward) ? panels - held_panels(backward) : 0;
  }

  // What one block receives in one step.
  constexpr int64_t inbox_bytes(bool backward) const {
    return backward ? sources() * warps / 2 * sizeof(Sums) : k_tiles(false) * k_tile_bytes(halves);
  }

  // Forward, each warp hands its partner two M tiles of sums for the partner's tile.
  FASTRNN_INLINE constexpr int swap_bytes() const {
    return tiles > 1 ? 2 * warps * sizeof(Sums) : 0;
  }

  // Two mailboxes, then inboxes, then two buffers of dz or the sums that warps swap, then weights.
  static constexpr int kMailboxBytes = 16;
  constexpr int64_t shared_bytes(bool backward) const {
    const int inboxes = variant != Variant::kGroup ? 2 : backward ? 0 : 1;
    return kMailboxBytes + inboxes * inbox_bytes(backward) +
           (backward ? 2 * k_tiles(true) * k_tile_bytes(halves) : swap_bytes()) +
           warps * spilled_panels(backward) * panel_bytes(halves);
  }

  // The global memory through which a group exchanges, for two steps.
  constexpr int64_t group_bytes(bool backward) const {
    return 2 * inbox_bytes(backward) * (backward ? blocks : 1);
  }

  constexpr Grid grid(int64_t teams, bool backward) const {
    return {teams * blocks, warps * kWarpSize, shared_bytes(backward),
            variant == Variant::kCluster ? blocks : 0, variant == Variant::kGroup};
  }
};

// How a block of the per-step kernel lays its warps over the matmul. Each takes two M tiles and
// four tiles, and every `k_splits`th K tile.
struct Arrangement {
  static constexpr int kWarps = 8, kMTiles = 2, kTiles = 4, kStages = 3;

  int rows, columns, k_splits;

  FASTRNN_INLINE constexpr int m_tiles() const { return rows * kMTiles; }
  FASTRNN_INLINE constexpr int tiles() const { return columns * kTiles; }

  constexpr int64_t stage_bytes(int halves) const {
    return k_splits * (m_tiles() * panel_bytes(halves) + tiles() * k_tile_bytes(halves));
  }

  // The warps' results take the place of the stages at the end.
  constexpr int64_t shared_bytes(int halves) const {
    return std::max<int64_t>(kStages * stage_bytes(halves),
                             kWarps * kMTiles * kTiles * sizeof(Sums));
  }
};

}  // namespace fastrnn::rnn
