// A single-threaded, register-blocked float32 matmul, out = A B + addend.
//
// B is packed into panels of up to kPanel columns. A tile of up to kTileRows rows
// of A is read in place, or converted, and multiplied against a whole panel.
#pragma once

#include "cpu/gemm/bfloat16_dot.h"
#include "cpu/gemm/dot_products.h"
#include "cpu/simd/elements.h"

namespace fastrnn {

constexpr int kPanelVectors = 4;
constexpr int kPanel = kPanelVectors * kLanes;
// With 16 registers a panel is done in two halves.
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;

// Up to kTileRows rows of both A and the result.
struct Tile {
  int rows;
  bool bfloat16_dot;          // Whether both operands hold pairs.
  const float* a[kTileRows];  // Entry k of a row is a[row][k * a_step].
  int64_t a_step;
  float* out[kTileRows];
  const float* addend[kTileRows];  // Added to the product; may be `out`. All null for none.
  const float* ahead;  // For each k, ahead[k * ahead_step] is fetched into L2 for later tiles.
  int64_t ahead_step;
};

// out[row][column + j] = addend[row][column + j] + sum over k < k_size of a[row][k] *
// panel[k][j], for j < width <= kPanel. The panel's rows hold whole vectors, `stride` floats apart.
void multiply_tile(const Tile& tile, const float* panel, int64_t stride, int64_t k_size,
                   int64_t column, int width);

// The same for a packed panel, whose rows have no gaps.
FASTRNN_INLINE void multiply_tile(const Tile& tile, const float* panel, int64_t k_size,
                                  int64_t column, int width) {
  multiply_tile(tile, panel, round_up(width, kLanes), k_size, column, width);
}

// As `partition`, dividing only between whole vectors, or at multiples of a larger `grain`.
FASTRNN_INLINE Range partition_vectors(int64_t count, int64_t part, int64_t parts,
                                       int64_t grain = kLanes) {
  const Range grains = partition(ceil_div(count, grain), part, parts);
  return {std::min(grains.begin * grain, count), std::min(grains.end * grain, count)};
}

// Columns [begin, end) of the `index`th of the panels that cover `columns`. Their widths differ by
// one vector at most, since a narrow panel runs below the peak rate.
inline int64_t panel_count(int64_t columns) { return ceil_div(columns, kPanel); }
inline Range panel_columns(int64_t columns, int64_t index) {
  return partition_vectors(columns, index, panel_count(columns));
}

// Packs the given rows and columns of `b` as one panel.
template <class Row>
void pack_panel(const ByRows<Row>& b, Range k_range, Range columns, float* panel) {
  const int64_t width = columns.size();
  for (int64_t k = k_range.begin; k < k_range.end; ++k) {
    const auto from = b.row(k) + columns.begin;
    for (int64_t j = 0; j < width; j += kLanes, panel += kLanes) {
      store(panel, load(from + j, width - j));
    }
  }
}

template <class Column>
void pack_panel(const ByColumns<Column>& b, Range k_range, Range columns, float* panel) {
  const int64_t stride = round_up(columns.size(), kLanes);
  for (int64_t j = columns.begin; j < columns.end; j += kLanes, panel += kLanes) {
    using Entries = decltype(b.column(0));
    Entries from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = j + i < columns.end ? b.column(j + i) : Entries{};
    for (int64_t k = k_range.begin; k < k_range.end; k += kLanes) {
      const int64_t rest = k_range.end - k;
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = from[i] ? load(from[i] + k, rest) : Vec{};
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < rest) store(panel + (k - k_range.begin + i) * stride, block[i]);
      }
    }
  }
}

// K is divided into blocks of at most this, so that a tile's rows stay in L1.
constexpr int64_t kBlockK = 512;
inline int64_t k_block_count(int64_t k_size) {
  return std::max<int64_t>(ceil_div(k_size, kBlockK), 1);
}

// Calls body(tile) for tiles of nearly equal height that cover the K block `k` of `rows` rows.
template <class First, class Out, class Addend, class Body>
FASTRNN_INLINE void for_each_tile(int64_t rows, const Strided<First>& a, Range k, bool bfloat16_dot,
                                  Out out, Addend addend, Body body) {
  constexpr bool kInPlace = std::is_convertible_v<decltype(a.first(0)), const float*>;
  alignas(64) float converted[kTileRows][kInPlace ? 1 : kBlockK];
  Tile tile;
  tile.bfloat16_dot = bfloat16_dot;
  tile.a_step = a.step;
  // Full tiles, except that the last two share what is left.
  for (int64_t row = 0; row < rows; row += tile.rows) {
    const int64_t rest = rows - row;
    tile.rows = rest >= 2 * kTileRows ? kTileRows : rest > kTileRows ? (rest + 1) / 2 : rest;
    for (int i = 0; i < tile.rows; ++i) {
      if constexpr (kInPlace) {
        tile.a[i] = a.first(row + i) + k.begin * a.step;
      } else {
        convert(a.first(row + i) + k.begin, k.size(), converted[i]);
        tile.a[i] = converted[i];
      }
      tile.out[i] = out(row + i);
      tile.addend[i] = addend(row + i);
    }
    // A Strided operand takes a new cache line at every k. The next few tiles need the ones beside.
    tile.ahead = tile.a[0] + 32;
    tile.ahead_step = a.step;
    body(tile);
  }
}

inline constexpr auto no_addend = [](int64_t) -> const float* { return nullptr; };

template <class Row>
Strided<Row> strided(const ByRows<Row>& a) {
  return {a.row, 1};
}
template <class First>
Strided<First> strided(const Strided<First>& a) {
  return a;
}

// This thread's room for a block of panels, which streams from L2.
constexpr int64_t kPackingFloats = kLanes * 4096;
float* packing_space();

// As `multiply`, packing B a block of panels at a time.
template <class A, class B, class Out, class Addend>
void multiply_by_panels(int64_t rows, int64_t columns, int64_t k_size, const A& a, const B& b,
                        Out out, Addend addend) {
  constexpr int64_t kMostPanels = 32;
  float* const packed = packing_space();
  const int64_t panels = panel_count(columns), k_blocks = k_block_count(k_size);
  const int64_t panel_size = std::max<int64_t>(ceil_div(k_size, k_blocks), 1) * kPanel;
  // A single tile reuses nothing, so it takes each panel while that is still in L1.
  const int64_t block = rows <= kTileRows ? 1 : std::min(kPackingFloats / panel_size, kMostPanels);
  for (int64_t first = 0; first < panels; first += block) {
    const int64_t count = std::min(block, panels - first);
    Range spans[kMostPanels];
    for (int64_t p = 0; p < count; ++p) spans[p] = panel_columns(columns, first + p);
    for (int64_t k_block = 0; k_block < k_blocks; ++k_block) {
      const Range k = partition(k_size, k_block, k_blocks);
      for (int64_t p = 0; p < count; ++p) pack_panel(b, k, spans[p], packed + p * panel_size);
      const auto earlier = [&](int64_t i) -> const float* { return k_block ? out(i) : addend(i); };
      for_each_tile(rows, strided(a), k, kHoldsPairs<B>, out, earlier, [&](const Tile& tile) {
        for (int64_t p = 0; p < count; ++p) {
          multiply_tile(tile, packed + p * panel_size, k.size(), spans[p].begin, spans[p].size());
        }
      });
    }
  }
}

// out(i)[j] = addend(i)[j] + sum over k of a(i, k) * b(k, j), for i < rows, j < columns and
// k < k_size. `a` is ByRows or Strided, and `b` is ByRows or ByColumns. `addend` may be `out`, or
// no_addend. Nothing outside these ranges is read or written.
template <class A, class B, class Out, class Addend>
void multiply(int64_t rows, int64_t columns, int64_t k_size, const A& a, const B& b, Out out,
              Addend addend) {
  if (rows == 0) return;
  if constexpr (requires {
                  a.row;
                  b.column;
                } && !kHoldsPairs<B>) {
    if (prefers_dots(rows, k_size))
      return multiply_by_dots(rows, columns, k_size, a, b, out, addend);
  }
  multiply_by_panels(rows, columns, k_size, a, b, out, addend);
}

// The same by the bfloat16 dot, if asked. A few rows read each weight once, and gain nothing by it.
template <class Row, class B, class Out, class Addend>
void multiply(bool bfloat16_dot, int64_t rows, int64_t columns, int64_t k_size,
              const ByRows<Row>& a, const B& b, Out out, Addend addend) {
  if constexpr (kMayPair<B>) {
    if (bfloat16_dot && rows > kFewRows) {
      return multiply(rows, columns, pair_count(k_size), a_pairs(a, k_size), b_pairs(b, k_size),
                      out, addend);
    }
  }
  multiply(rows, columns, k_size, a, b, out, addend);
}

// The room that all of B takes once packed.
inline int64_t packed_floats(int64_t k_size, int64_t columns) {
  return k_size * round_up(columns, kLanes);
}

}  // namespace fastrnn
