// A matrix product for operands that stream from main memory a block at a time. While one block is
// multiplied, the next is fetched, at an even pace.
#pragma once

#include "cpu/gemm/matmul.h"

namespace fastrnn {

// Memory that the next product will need.
struct Upcoming {
  const void* data;
  int64_t bytes;
};

// A packed right operand. Its panels are whole register tiles, save the last.
class Panels {
 public:
  // `space` holds PackedMatrix::floats(depth, columns).
  template <class Right>
  Panels(bool paired, const Right& right, int64_t depth, int64_t columns, float* space)
      : paired_(paired),
        entries_(depth),
        depth_(paired ? pair_count(depth) : depth),
        columns_(columns),
        space_(space) {
    for (int64_t j = 0; j < columns; j += kWidth) {
      pack_whole_panel(paired, right, depth, {j, std::min(j + kWidth, columns)},
                       space + j * depth_);
    }
  }

  // As the function `multiply`.
  template <class Left, class Out, class Addend>
  void multiply(int64_t rows, const Left& left, Out out, Addend addend, Upcoming upcoming) const {
    with_left(paired_, left, entries_,
              [&](const auto& fit) { run(rows, fit, out, addend, upcoming); });
  }

 private:
  template <class Left, class Out, class Addend>
  void run(int64_t rows, const Left& left, Out out, Addend addend, Upcoming upcoming) const {
    const int64_t steps = ceil_div(rows, kTileRows) * ceil_div(columns_, kWidth) * depth_;
    const int64_t wanted = upcoming.bytes / sizeof(float), layers = layer_count(depth_);
    const int64_t pace = ceil_div(wanted, std::max<int64_t>(steps, 1));
    int64_t fetched = 0;
    for (int64_t layer = 0; layer < layers; ++layer) {
      const Range k = partition(depth_, layer, layers);
      const auto earlier = [&](int64_t i) -> const float* { return layer ? out(i) : addend(i); };
      const int64_t group = round_up(kGroupFloats / std::max<int64_t>(k.size(), 1), kWidth);
      for (int64_t begin = 0; begin < columns_; begin += group) {
        for_each_tile(rows, strided(left), k, paired_, out, earlier, [&](Tile& tile) {
          for (int64_t j = begin; j < std::min(begin + group, columns_); j += kWidth) {
            tile.ahead = static_cast<const float*>(upcoming.data) + fetched;
            tile.ahead_step = fetched < wanted ? pace : 0;
            fetched += tile.ahead_step * k.size();
            const int64_t width = std::min(kWidth, columns_ - j);
            const float* panel = space_ + j * depth_ + PackedMatrix::floats(k.begin, width);
            multiply_tile(tile, panel, k.size(), j, width);
          }
        });
      }
    }
  }

  static constexpr int64_t kWidth = kTileVectors * kLanes;
  static constexpr int64_t kGroupFloats = 1 << 16;  // Panels that stay in L2 while the rows pass.

  bool paired_;
  int64_t entries_, depth_, columns_;
  const float* space_;
};

}  // namespace fastrnn
