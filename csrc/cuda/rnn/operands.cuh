// The recurrent product's operands: floats into scaled float16 planes, and panel times chunk.
#pragma once

#include "cuda/rnn/tiles.h"
#include "cuda/runtime/device.cuh"

namespace fastrnn::lstm {

FASTRNN_DEVICE int lane() { return thread_index() % kWarpSize; }
FASTRNN_DEVICE int lane_group() { return lane() / 4; }
FASTRNN_DEVICE int lane_member() { return lane() % 4; }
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

// Two scaled values as float16, in a word for each plane.
template <int kPlanes>
struct Pair {
  uint32_t words[kPlanes];

  FASTRNN_DEVICE Pair(float first, float second) {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Float16 low = narrow<Float16>(first), high = narrow<Float16>(second);
      words[plane] = low.bits | uint32_t{high.bits} << 16;
      first -= widen(low);
      second -= widen(high);
    }
  }
};

// Gates run octet by octet, as i, f, g and o. This gives gate `index`'s row in PyTorch's order, or
// -1 past the last unit.
FASTRNN_DEVICE int gate_row(int index, int hidden) {
  const int unit = index / kChunkDepth * kOctet + index % kOctet;
  return unit < hidden ? index % kChunkDepth / kOctet * hidden + unit : -1;
}

// Zero unless `inside`. Without a branch, many loads are in flight at once.
template <class T>
FASTRNN_DEVICE float entry(const T* tensor, int64_t index, bool inside) {
  const float value = widen(tensor[inside ? index : 0]);
  return inside ? value : 0;
}

// A block turns one strip of the matrix `at(row, depth)` into panels, scaling each row to fill
// float16's range. `row_scales` receives what undoes that.
template <int kWarps, class At>
FASTRNN_DEVICE void pack_strip(At at, int strip, int chunks, int planes, char* panels,
                               float* row_scales) {
  // Word i of fragment f holds rows and depths as `mma` wants them.
  const auto weight = [&](int f, int i, int element) {
    return at(strip * kStripRows + lane_group() + i % 2 * 8,
              16 * f + 2 * lane_member() + i / 2 * 8 + element);
  };

  float scales[2] = {};
#pragma unroll 4
  for (int f = warp(); f < 2 * chunks; f += kWarps) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      scales[i % 2] = fmaxf(scales[i % 2], fabsf(weight(f, i % 4, i / 4)));
  }
  float* largest = shared_memory<float>();  // [kWarps, kStripRows].
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float found = largest_in_lanes<1, 2>(scales[half]);
    if (lane_member() == 0) largest[warp() * kStripRows + half * 8 + lane_group()] = found;
  }
  sync_block();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * 8 + lane_group();
    for (int w = 0; w < kWarps; ++w)
      scales[half] = fmaxf(scales[half], largest[w * kStripRows + row]);
    scales[half] = scale_for(scales[half]);
    if (warp() == 0 && lane_member() == 0) {
      row_scales[row] = inverse_scale(scales[half]);
    }
  }

  // A Panel<1> is a Panel<2> without its second plane.
#pragma unroll 2
  for (int f = warp(); f < 2 * chunks; f += kWarps) {
    Words high, low;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair<2> pair(weight(f, i, 0) * scales[i % 2], weight(f, i, 1) * scales[i % 2]);
      high.items[i] = pair.words[0];
      low.items[i] = pair.words[1];
    }
    auto* panel = reinterpret_cast<Panel<2>*>(panels + f / 2 * panel_bytes(planes));
    panel->fragments[0][f % 2][lane()] = high;
    if (planes == 2) panel->fragments[1][f % 2][lane()] = low;
  }
}

// A lane's share of a panel.
template <int kPlanes>
struct Weights {
  Words fragments[kPlanes][2];

  FASTRNN_DEVICE static Weights of(const Panel<kPlanes>& panel) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2 * kPlanes; ++i) {
      weights.fragments[i / 2][i % 2] = panel.fragments[i / 2][i % 2][lane()];
    }
    return weights;
  }
};

// Starts copying a lane's share of a panel, or of zeros unless `valid`.
template <int kPlanes>
FASTRNN_DEVICE void copy_panel(Panel<kPlanes>& shared, const Panel<kPlanes>* panel, bool valid) {
#pragma unroll
  for (int i = 0; i < 2 * kPlanes; ++i) {
    copy_async(&shared.fragments[i / 2][i % 2][lane()], &panel->fragments[i / 2][i % 2][lane()],
               valid);
  }
}

// A lane's share of a chunk in shared memory.
template <int kPlanes>
struct Columns {
  uint32_t fragments[kPlanes][4];

  FASTRNN_DEVICE static Columns of(const Chunk<kPlanes>& chunk) {
    Columns columns;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      load_transposed(columns.fragments[plane], &chunk.matrices[plane][lane() / 8][lane() % 8 * 4]);
    }
    return columns;
  }
};

// The scales of a lane's two columns.
using ColumnScales = Packet<float, 2>;

template <int kPlanes>
FASTRNN_DEVICE ColumnScales scales_of(const Chunk<kPlanes>& chunk) {
  return reinterpret_cast<const ColumnScales*>(chunk.scales)[lane_member()];
}

template <int kPlanes>
FASTRNN_DEVICE void multiply_planes(float (&sums)[4], const Weights<kPlanes>& weights,
                                    int weight_plane, const Columns<kPlanes>& columns,
                                    int column_plane) {
  const uint32_t* b = columns.fragments[column_plane];
  mma(sums, weights.fragments[weight_plane][0].items, b[0], b[1]);
  mma(sums, weights.fragments[weight_plane][1].items, b[2], b[3]);
}

// sums += (weights * columns) * scales. The small planes go first, and the long sum is left to
// ordinary additions, because a tensor core may round its own towards zero.
template <int kPlanes>
FASTRNN_DEVICE void add_product(float (&sums)[4], const Weights<kPlanes>& weights,
                                const Columns<kPlanes>& columns, ColumnScales scales) {
  float product[4] = {};
  if constexpr (kPlanes == 2) {
    multiply_planes(product, weights, 1, columns, 0);
    multiply_planes(product, weights, 0, columns, 1);
  }
  multiply_planes(product, weights, 0, columns, 0);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += product[i] * scales.items[i % 2];
}

// sums += weights * columns.
template <int kPlanes>
FASTRNN_DEVICE void add_product(float (&sums)[4], const Weights<kPlanes>& weights,
                                const Columns<kPlanes>& columns) {
  if constexpr (kPlanes == 1) {
    multiply_planes(sums, weights, 0, columns, 0);
  } else {
    add_product(sums, weights, columns, {1, 1});
  }
}

}  // namespace fastrnn::lstm
