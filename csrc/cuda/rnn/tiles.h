// How the LSTM's recurrent product is cut up, and what the pieces take in shared memory.
//
// Both passes multiply a matrix of weights by one column for each sequence:
//
//   forward:   z [4H] += w_hh [4H, H] h [H]        backward:   dh [H] = w_hh^T [H, 4H] dz [4H]
//
// Columns come in *tiles* of 8 sequences, rows in *strips* of 16, and depth in *chunks* of 32. A
// warp owns the cells of an *octet* of 8 hidden units, for one tile. Its 32 gates are two strips
// forward, (i, f) then (g, o), and one chunk backward.
//
// Operands are float16, scaled by powers of two. Strict float32 has two *planes*: the value rounded
// to float16, and what that left over.
#pragma once

#include <algorithm>

#include "common/dtype.h"
#include "cuda/runtime/launch.h"

namespace fastrnn::lstm {

constexpr int kTile = 8, kOctet = 8, kStripRows = 16, kChunkDepth = 32;
constexpr int kOctetsPerChunk = kChunkDepth / kOctet;

// Sequences are sorted by length among this many neighbours. That evens out a tile nearly as well
// as a full sort would, in linear time and one launch.
constexpr int kSortWindow = 256;

constexpr int planes_for(DType dtype, bool tf32) {
  return dtype == DType::kFloat32 && !tf32 ? 2 : 1;
}

// A strip by a chunk of weights, as the lanes of two `mma` hold it.
template <int kPlanes>
struct Panel {
  Words fragments[kPlanes][2][kWarpSize];
};

// A chunk by a tile of h or dz, in four 8 x 8 matrices of a row for each unit. Word `lane` of a
// matrix holds the two cells of that lane. Only dz has `scales`, which undo those of its columns.
template <int kPlanes>
struct alignas(16) Chunk {
  uint32_t matrices[kPlanes][4][kWarpSize];
  float scales[kTile];
};

// A strip by a tile of results, as the lanes of an `mma` hold it.
struct Sums {
  Packet<float, 4> lanes[kWarpSize];
};

FASTRNN_INLINE constexpr int64_t panel_bytes(int planes) {
  return planes == 1 ? sizeof(Panel<1>) : sizeof(Panel<2>);
}
constexpr int64_t chunk_bytes(int planes) {
  return planes == 1 ? sizeof(Chunk<1>) : sizeof(Chunk<2>);
}

// One direction's recurrent weights, as [strips, chunks] panels.
struct Matrix {
  int strips, chunks;

  FASTRNN_INLINE static constexpr Matrix of(int hidden, bool backward) {
    const int octets = ceil_div(hidden, kOctet);
    return backward ? Matrix{int(ceil_div(octets, 2)), octets}
                    : Matrix{2 * octets, int(ceil_div(octets, kOctetsPerChunk))};
  }

  // The per-step kernel runs whole chunks of octets forward, to write the unused end of h as zeros.
  FASTRNN_INLINE constexpr int launched_strips(bool backward) const {
    return backward ? strips : 2 * kOctetsPerChunk * chunks;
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
  int planes;
  int warps;  // In a block, each with an octet of one tile.
  int blocks;
  int tiles = 1;

  // A lone block's kernel is built for at most this many warps.
  FASTRNN_INLINE constexpr int warp_limit() const { return warps <= 8 ? 8 : 16; }

  // How many panels a warp keeps in registers: as many as leave it enough for everything else,
  // out of 255, or of 128 in a block of 16 warps. The rest are *spilled* to shared memory.
  FASTRNN_INLINE constexpr int held_panels(bool backward) const {
    if (variant == Variant::kBlock) return warp_limit() == 8 || backward ? 4 : 6;
    return planes == 1 ? 16 : backward ? 8 : 6;
  }

  FASTRNN_INLINE constexpr int block_octets() const { return warps / tiles; }

  // Forward, the chunks of each tile that a warp multiplies: every `tiles`th.
  FASTRNN_INLINE constexpr int warp_chunks() const {
    if (variant == Variant::kBlock) return warp_limit() / kOctetsPerChunk;
    const int needed = ceil_div(block_octets() * blocks, kOctetsPerChunk * tiles);
    const int held = held_panels(false) / 2;
    return needed > held ? needed : held;
  }

  // The chunks of h, the tiles taking turns, or of dz that a block holds.
  FASTRNN_INLINE constexpr int chunks(bool backward) const {
    if (!backward) return warp_chunks() * tiles * tiles;
    return variant == Variant::kBlock ? warp_limit() : warps;
  }

  // How many partial sums make up a dh. A lone block has two warps for each strip.
  FASTRNN_INLINE constexpr int sources() const { return variant == Variant::kBlock ? 2 : blocks; }

  // The strips that a warp multiplies backward, at most.
  FASTRNN_INLINE constexpr int backward_strips() const { return ceil_div(blocks, 2 * tiles); }

  FASTRNN_INLINE constexpr int spilled_panels(bool backward) const {
    const int panels = backward && variant != Variant::kBlock ? backward_strips() * block_octets()
                                                              : 2 * warp_chunks();
    return panels > held_panels(backward) ? panels - held_panels(backward) : 0;
  }

  // What one block receives in one step.
  constexpr int64_t inbox_bytes(bool backward) const {
    return backward ? sources() * warps / 2 * sizeof(Sums) : chunks(false) * chunk_bytes(planes);
  }

  // Forward, each warp hands its partner two strips of sums for the partner's tile.
  FASTRNN_INLINE constexpr int swap_bytes() const {
    return tiles > 1 ? 2 * warps * sizeof(Sums) : 0;
  }

  // Two mailboxes, then inboxes, then two buffers of dz or the sums that warps swap, then weights.
  static constexpr int kMailboxBytes = 16;
  constexpr int64_t shared_bytes(bool backward) const {
    const int inboxes = variant != Variant::kGroup ? 2 : backward ? 0 : 1;
    return kMailboxBytes + inboxes * inbox_bytes(backward) +
           (backward ? 2 * chunks(true) * chunk_bytes(planes) : swap_bytes()) +
           warps * spilled_panels(backward) * panel_bytes(planes);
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

// How a block of the per-step kernel lays its warps over the product. Each takes two strips and
// four tiles, and every `depth`th chunk.
struct Arrangement {
  static constexpr int kWarps = 8, kStrips = 2, kTiles = 4, kStages = 3;

  int rows, columns, depth;

  FASTRNN_INLINE constexpr int strips() const { return rows * kStrips; }
  FASTRNN_INLINE constexpr int tiles() const { return columns * kTiles; }

  constexpr int64_t stage_bytes(int planes) const {
    return depth * (strips() * panel_bytes(planes) + tiles() * chunk_bytes(planes));
  }

  // The warps' results take the place of the stages at the end.
  constexpr int64_t shared_bytes(int planes) const {
    return std::max<int64_t>(kStages * stage_bytes(planes),
                             kWarps * kStrips * kTiles * sizeof(Sums));
  }
};

}  // namespace fastrnn::lstm
