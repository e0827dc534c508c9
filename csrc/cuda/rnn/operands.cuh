// The recurrent matmul's operands: floats into scaled float16 halves, and panel times K tile.
#pragma once

#include "cuda/rnn/tiles.h"
#include "cuda/runtime/device.cuh"

namespace fastrnn::rnn {

FASTRNN_DEVICE int lane() { return thread_index() % kWarpSize; }
FASTRNN_DEVICE int quad() { return lane() / 4; }
FASTRNN_DEVICE int quad_lane() { return lane() % 4; }
FASTRNN_DEVICE int warp() { return thread_index() / kWarpSize; }

// The power of two that brings `largest` into [2^14, 2^15), as far as a float can.
FASTRNN_DEVICE float scale_for(float largest) {
  const int exponent = min(max(int(bit_cast<uint32_t>(largest) >> 23 & 0xff), 15), 254);
  return bit_cast<float>((268 - exponent) << 23);
}

FASTRNN_DEVICE float inverse_scale(float scale) {
  return bit_cast<float>((254 << 23) - bit_cast<int>(scale));
}

// The largest `value` among the lanes that differ only in the bits from `kFirst` to `kLast`.
template <int kFirst, int kLast>
FASTRNN_DEVICE float largest_in_lanes(float value) {
#pragma unroll
  for (int bit = kFirst; bit <= kLast; bit *= 2) value = fmaxf(value, shuffle_xor(value, bit));
  return value;
}

// Two scaled values as float16, in a word for each half.
template <int kHalves>
struct Pair {
  uint32_t words[kHalves];

  FASTRNN_DEVICE Pair(float first, float second) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Float16 even = narrow<Float16>(first), odd = narrow<Float16>(second);
      words[half] = even.bits | uint32_t{odd.bits} << 16;
      first -= widen(even);
      second -= widen(odd);
    }
  }
};

// Slots run unit group by unit group. This gives slot `index`'s row of w_hh, or -1 if it has none.
FASTRNN_DEVICE int weight_row(int index, int hidden, const SlotMap& map) {
  const int unit = index / kKTile * kUnitGroup + index % kUnitGroup;
  const int gate = map.gate_in[index % kKTile / kUnitGroup];
  return unit < hidden && gate >= 0 ? gate * hidden + unit : -1;
}

// Zero unless `inside`. Without a branch, many loads are in flight at once.
template <class T>
FASTRNN_DEVICE float entry(const T* tensor, int64_t index, bool inside) {
  const float value = widen(tensor[inside ? index : 0]);
  return inside ? value : 0;
}

// A block turns one M tile of the matrix `at(row, k)` into panels, scaling each row to fill
// float16's range. `row_scales` receives what undoes that.
template <int kWarps, class At>
FASTRNN_DEVICE void pack_m_tile(At at, int m_tile, int k_tiles, int halves, char* panels,
                                float* row_scales) {
  // Word i of fragment f holds rows and columns as `mma` wants them.
  const auto weight = [&](int f, int i, int element) {
    return at(m_tile * kMTile + quad() + i % 2 * 8, 16 * f + 2 * quad_lane() + i / 2 * 8 + element);
  };

  float scales[2] = {};
#pragma unroll 4
  for (int f = warp(); f < 2 * k_tiles; f += kWarps) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scales[i % 2] = fmaxf(scales[i % 2], fabsf(weight(f, i % 4, i / 4)));
  }
  float* largest = shared_memory<float>();  // [kWarps, kMTile].
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float found = largest_in_lanes<1, 2>(scales[i]);
    if (quad_lane() == 0) largest[warp() * kMTile + i * 8 + quad()] = found;
  }
  sync_block();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = i * 8 + quad();
    for (int w = 0; w < kWarps; ++w) scales[i] = fmaxf(scales[i], largest[w * kMTile + row]);
    scales[i] = scale_for(scales[i]);
    if (warp() == 0 && quad_lane() == 0) {
      row_scales[row] = inverse_scale(scales[i]);
    }
  }

  // A Panel<1> is a Panel<2> without its low half.
#pragma unroll 2
  for (int f = warp(); f < 2 * k_tiles; f += kWarps) {
    Words high, low;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair<2> pair(weight(f, i, 0) * scales[i % 2], weight(f, i, 1) * scales[i % 2]);
      high.items[i] = pair.words[0];
      low.items[i] = pair.words[1];
    }
    auto* panel = reinterpret_cast<Panel<2>*>(panels + f / 2 * panel_bytes(halves));
    panel->fragments[0][f % 2][lane()] = high;
    if (halves == 2) panel->fragments[1][f % 2][lane()] = low;
  }
}

// A lane's part of a panel.
template <int kHalves>
struct Weights {
  Words fragments[kHalves][2];

  FASTRNN_DEVICE static Weights of(const Panel<kHalves>& panel) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      weights.fragments[i / 2][i % 2] = panel.fragments[i / 2][i % 2][lane()];
    }
    return weights;
  }
};

// Starts copying a lane's part of a panel, or of zeros unless `valid`.
template <int kHalves>
FASTRNN_DEVICE void copy_panel(Panel<kHalves>& shared, const Panel<kHalves>* panel, bool valid) {
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i) {
    copy_async(&shared.fragments[i / 2][i % 2][lane()], &panel->fragments[i / 2][i % 2][lane()],
               valid);
  }
}

// A lane's part of a K tile in shared memory.
template <int kHalves>
struct Columns {
  uint32_t fragments[kHalves][4];

  FASTRNN_DEVICE static Columns of(const KTile<kHalves>& k_tile) {
    Columns columns;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      load_transposed(columns.fragments[half], &k_tile.matrices[half][lane() / 8][lane() % 8 * 4]);
    }
    return columns;
  }
};

// The scales of a lane's two columns.
using ColumnScales = Packet<float, 2>;

template <int kHalves>
FASTRNN_DEVICE ColumnScales scales_of(const KTile<kHalves>& k_tile) {
  return reinterpret_cast<const ColumnScales*>(k_tile.scales)[quad_lane()];
}

template <int kHalves>
FASTRNN_DEVICE void multiply_halves(float (&sums)[4], const Weights<kHalves>& weights,
                                    int weight_half, const Columns<kHalves>& columns,
                                    int column_half) {
  const uint32_t* b = columns.fragments[column_half];
  mma(sums, weights.fragments[weight_half][0].items, b[0], b[1]);
  mma(sums, weights.fragments[weight_half][1].items, b[2], b[3]);
}

// sums += (weights * columns) * scales. The low halves go first, and the long sum is left to
// ordinary additions, because a tensor core may round its own towards zero.
template <int kHalves>
FASTRNN_DEVICE void add_matmul(float (&sums)[4], const Weights<kHalves>& weights,
                               const Columns<kHalves>& columns, ColumnScales scales) {
  float matmul[4] = {};
  if constexpr (kHalves == 2) {
    multiply_halves(matmul, weights, 1, columns, 0);
    multiply_halves(matmul, weights, 0, columns, 1);
  }
  multiply_halves(matmul, weights, 0, columns, 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += matmul[i] * scales.items[i % 2];
}

// sums += weights * columns.
template <int kHalves>
FASTRNN_DEVICE void add_matmul(float (&sums)[4], const Weights<kHalves>& weights,
                               const Columns<kHalves>& columns) {
  if constexpr (kHalves == 1) {
    multiply_halves(sums, weights, 0, columns, 0);
  } else {
    add_matmul(sums, weights, columns, {1, 1});
  }
}

}  // namespace fastrnn::rnn
