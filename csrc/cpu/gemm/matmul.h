// A single-threaded, register-blocked float32 matrix product.
//
// The right operand is packed into panels of up to kPanel columns. A tile of up to kTileRows rows
// of the left operand is read where it lies, or converted, and multiplied against a whole panel.
#pragma once

#include "cpu/gemm/bfloat16_dot.h"
#include "cpu/gemm/dot_products.h"
#include "cpu/simd/elements.h"

namespace fastrnn {

constexpr int kPanelVectors = 4;
constexpr int kPanel = kPanelVectors * kLanes;
// With 16 registers a panel is done in two halves.
constexpr int kTileVectors = kRegisters == 32 ? 4 : 2;

// Up to kTileRows rows of both the left operand and the result.
struct Tile {
  int rows;
  bool paired;                   // Whether both operands hold pairs.
  const float* left[kTileRows];  // Entry k of a row is left[row][k * left_step].
  int64_t left_step;
  float* out[kTileRows];
  const float* addend[kTileRows];  // Added to the product; may be `out`. All null for none.
  const float* ahead;  // For each k, ahead[k * ahead_step] is fetched into L2 for later tiles.
  int64_t ahead_step;
};

// out[row][column + j] = addend[row][column + j] + sum over k < depth of left[row][k] *
// panel[k][j], for j < width <= kPanel. The panel's rows are round_up(width, kLanes) floats apart.
void multiply_tile(const Tile& tile, const float* panel, int64_t depth, int64_t column, int width);

// As `share`, cutting only between whole vectors.
inline Range partition_vectors(int64_t count, int64_t part, int64_t parts) {
  const Range vectors = partition(ceil_div(count, kLanes), part, parts);
  return {std::min(vectors.begin * kLanes, count), std::min(vectors.end * kLanes, count)};
}

// Columns [begin, end) of the `index`th of the panels that cover `columns`. Their widths differ by
// one vector at most, since a narrow panel runs below the peak rate.
inline int64_t panel_count(int64_t columns) { return ceil_div(columns, kPanel); }
inline Range panel_columns(int64_t columns, int64_t index) {
  return partition_vectors(columns, index, panel_count(columns));
}

// Packs the given rows and columns of `right` as one panel.
template <class Row>
void pack_panel(const ByRows<Row>& right, Range depth, Range columns, float* panel) {
  const int64_t width = columns.size();
  for (int64_t k = depth.begin; k < depth.end; ++k) {
    const auto from = right.row(k) + columns.begin;
    for (int64_t j = 0; j < width; j += kLanes, panel += kLanes) {
      store(panel, load(from + j, width - j));
    }
  }
}

template <class Column>
void pack_panel(const ByColumns<Column>& right, Range depth, Range columns, float* panel) {
  const int64_t stride = round_up(columns.size(), kLanes);
  for (int64_t j = columns.begin; j < columns.end; j += kLanes, panel += kLanes) {
    using Entries = decltype(right.column(0));
    Entries from[kLanes];
    for (int i = 0; i < kLanes; ++i)
      from[i] = j + i < columns.end ? right.column(j + i) : Entries{};
    for (int64_t k = depth.begin; k < depth.end; k += kLanes) {
      const int64_t left = depth.end - k;
      Vec block[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) block[i] = from[i] ? load(from[i] + k, left) : Vec{};
      transpose(block);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < left) store(panel + (k - depth.begin + i) * stride, block[i]);
      }
    }
  }
}

// The depth is cut into layers of at most this, so that a tile's rows stay in L1.
constexpr int64_t kLayerDepth = 512;
inline int64_t layer_count(int64_t depth) {
  return std::max<int64_t>(ceil_div(depth, kLayerDepth), 1);
}

// Calls body(tile) for tiles of nearly equal height that cover the layer `k` of `rows` rows.
template <class First, class Out, class Addend, class Body>
FASTRNN_INLINE void for_each_tile(int64_t rows, const Strided<First>& left, Range k, bool paired,
                                  Out out, Addend addend, Body body) {
  constexpr bool kInPlace = std::is_convertible_v<decltype(left.first(0)), const float*>;
  alignas(64) float converted[kTileRows][kInPlace ? 1 : kLayerDepth];
  Tile tile;
  tile.paired = paired;
  tile.left_step = left.step;
  // Full tiles, except that the last two share what is left.
  for (int64_t row = 0; row < rows; row += tile.rows) {
    const int64_t rest = rows - row;
    tile.rows = rest >= 2 * kTileRows ? kTileRows : rest > kTileRows ? (rest + 1) / 2 : rest;
    for (int i = 0; i < tile.rows; ++i) {
      if constexpr (kInPlace) {
        tile.left[i] = left.first(row + i) + k.begin * left.step;
      } else {
        convert(left.first(row + i) + k.begin, k.size(), converted[i]);
        tile.left[i] = converted[i];
      }
      tile.out[i] = out(row + i);
      tile.addend[i] = addend(row + i);
    }
    // A Strided operand takes a new cache line at every k. The next few tiles need the ones beside.
    tile.ahead = tile.left[0] + 32;
    tile.ahead_step = left.step;
    body(tile);
  }
}

inline constexpr auto no_addend = [](int64_t) -> const float* { return nullptr; };

template <class Row>
Strided<Row> strided(const ByRows<Row>& left) {
  return {left.row, 1};
}
template <class First>
Strided<First> strided(const Strided<First>& left) {
  return left;
}

// This thread's room for a block of panels, which streams from L2.
constexpr int64_t kPackingFloats = kLanes * 4096;
float* packing_space();

// out(i)[j] = addend(i)[j] + sum over k of left(i, k) * right(k, j), for i < rows, j < columns and
// k < depth. `left` is ByRows or Strided, and `right` is ByRows or ByColumns. `addend` may be
// `out`, or no_addend. Nothing outside these ranges is read or written.
template <class Left, class Right, class Out, class Addend>
void multiply(int64_t rows, int64_t columns, int64_t depth, const Left& left, const Right& right,
              Out out, Addend addend) {
  if (rows == 0) return;
  if constexpr (requires {
                  left.row;
                  right.column;
                } && !kIsPaired<Right>) {
    if (rows < kManyRows && !packing_pays(rows, depth)) {
      return multiply_by_dots(rows, columns, depth, left, right, out, addend);
    }
  }
  constexpr int64_t kMostPanels = 32;
  float* const packed = packing_space();
  const int64_t panels = panel_count(columns), layers = layer_count(depth);
  const int64_t panel_size = std::max<int64_t>(ceil_div(depth, layers), 1) * kPanel;
  // A single tile reuses nothing, so it takes each panel while that is still in L1.
  const int64_t block = rows <= kTileRows ? 1 : std::min(kPackingFloats / panel_size, kMostPanels);
  for (int64_t first = 0; first < panels; first += block) {
    const int64_t count = std::min(block, panels - first);
    Range spans[kMostPanels];
    for (int64_t p = 0; p < count; ++p) spans[p] = panel_columns(columns, first + p);
    for (int64_t layer = 0; layer < layers; ++layer) {
      const Range k = partition(depth, layer, layers);
      for (int64_t p = 0; p < count; ++p) pack_panel(right, k, spans[p], packed + p * panel_size);
      const auto earlier = [&](int64_t i) -> const float* { return layer ? out(i) : addend(i); };
      for_each_tile(rows, strided(left), k, kIsPaired<Right>, out, earlier, [&](const Tile& tile) {
        for (int64_t p = 0; p < count; ++p) {
          multiply_tile(tile, packed + p * panel_size, k.size(), spans[p].begin, spans[p].size());
        }
      });
    }
  }
}

// The same in bfloat16, if `paired`. Dot products read each weight once, and gain nothing by that.
template <class Row, class Right, class Out, class Addend>
void multiply(bool paired, int64_t rows, int64_t columns, int64_t depth, const ByRows<Row>& left,
              const Right& right, Out out, Addend addend) {
  if constexpr (kMayPair<Right>) {
    if (paired && rows > kFewRows) {
      return multiply(rows, columns, pair_count(depth), left_pairs(left, depth),
                      right_pairs(right, depth), out, addend);
    }
  }
  multiply(rows, columns, depth, left, right, out, addend);
}

// `pack_panel` at full depth, in pairs if `paired`.
template <class Right>
void pack_whole_panel(bool paired, const Right& right, int64_t depth, Range columns, float* panel) {
  if constexpr (kMayPair<Right>) {
    if (paired)
      return pack_panel(right_pairs(right, depth), {0, pair_count(depth)}, columns, panel);
  }
  pack_panel(right, {0, depth}, columns, panel);
}

// Calls body(left), with the left operand as panels that are `paired` or not need it. A Strided
// one must hold its pairs already.
template <class Left, class Body>
void with_left(bool paired, const Left& left, int64_t depth, Body body) {
  if constexpr (kMayPair<Left> && requires { left.row; }) {
    if (paired) return body(left_pairs(left, depth));
  }
  body(left);
}

// A right operand that is packed once and then multiplied many times.
class PackedMatrix {
 public:
  static int64_t floats(int64_t depth, int64_t columns) {
    return depth * round_up(columns, kLanes);
  }

  // `space` holds floats(depth, columns). Threads may share it, and each pack one of `parts`.
  template <class Right>
  PackedMatrix(bool paired, const Right& right, int64_t depth, int64_t columns, float* space,
               int part = 0, int parts = 1)
      : paired_(paired),
        entries_(depth),
        depth_(paired ? pair_count(depth) : depth),
        columns_(columns),
        space_(space) {
    const Range own = partition(panel_count(columns), part, parts);
    for (int64_t p = own.begin; p < own.end; ++p) {
      const Range span = panel_columns(columns, p);
      pack_whole_panel(paired, right, depth, span, space + span.begin * depth_);
    }
  }

  // As the function `multiply`.
  template <class Left, class Out, class Addend>
  void multiply(int64_t rows, const Left& left, Out out, Addend addend) {
    with_left(paired_, left, entries_, [&](const auto& fit) { run(rows, fit, out, addend); });
  }

 private:
  template <class Left, class Out, class Addend>
  void run(int64_t rows, const Left& left, Out out, Addend addend) {
    const int64_t panels = panel_count(columns_), layers = layer_count(depth_);
    // Each pass starts with the panels that the last one ended with, which are still in cache.
    descending_ = !descending_;
    Part next = part(0, 0, panels, layers);
    for (int64_t p = 0; p < panels; ++p) {
      for (int64_t layer = 0; layer < layers; ++layer) {
        const Part now = next;
        if (layer + 1 < layers) {
          next = part(p, layer + 1, panels, layers);
        } else if (p + 1 < panels) {
          next = part(p + 1, 0, panels, layers);
        }
        // The first tiles fetch the next part, which may be as far away as main memory.
        int64_t fetched = 0;
        const auto earlier = [&](int64_t i) -> const float* { return layer ? out(i) : addend(i); };
        for_each_tile(rows, strided(left), now.k, paired_, out, earlier, [&](Tile& tile) {
          if (rows > kTileRows && fetched < floats(next.k.size(), next.span.size())) {
            tile.ahead = next.data + fetched;
            tile.ahead_step = kLineFloats;
            fetched += now.k.size() * kLineFloats;
          }
          multiply_tile(tile, now.data, now.k.size(), now.span.begin, now.span.size());
        });
      }
    }
  }

  static constexpr int64_t kLineFloats = 16;

  // One layer of one panel.
  struct Part {
    Range span, k;
    const float* data;
  };

  Part part(int64_t p, int64_t layer, int64_t panels, int64_t layers) const {
    const Range span = panel_columns(columns_, descending_ ? panels - 1 - p : p);
    const Range k = partition(depth_, layer, layers);
    return {span, k, space_ + span.begin * depth_ + floats(k.begin, span.size())};
  }

  bool paired_;
  int64_t entries_, depth_, columns_;
  const float* space_;
  bool descending_ = false;
};

}  // namespace fastrnn
