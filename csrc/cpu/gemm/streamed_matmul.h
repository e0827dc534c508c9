// A matmul for operands that stream from main memory a block at a time. While one block is
// multiplied, the next is fetched, at an even pace.
#pragma once

#include "cpu/gemm/matmul.h"

namespace fastrnn {

// Memory that the next matmul will need.
struct Upcoming {
  const void* data;
  int64_t bytes;
};

// `pack_panel` for all of K, in pairs if `bfloat16_dot`.
template <class B>
void pack_whole_panel(bool bfloat16_dot, const B& b, int64_t k_size, Range columns, float* panel) {
  if constexpr (kMayPair<B>) {
    if (bfloat16_dot)
      return pack_panel(b_pairs(b, k_size), {0, pair_count(k_size)}, columns, panel);
  }
  pack_panel(b, {0, k_size}, columns, panel);
}

// Calls body(a), with A in pairs if `bfloat16_dot`. A Strided A must hold its pairs already.
template <class A, class Body>
void with_a(bool bfloat16_dot, const A& a, int64_t k_size, Body body) {
  if constexpr (kMayPair<A> && requires { a.row; }) {
    if (bfloat16_dot) return body(a_pairs(a, k_size));
  }
  body(a);
}

// A packed B. Its panels are whole register tiles, save the last.
class Panels {
 public:
  // `space` holds packed_floats(k_size, columns).
  template <class B>
  Panels(bool bfloat16_dot, const B& b, int64_t k_size, int64_t columns, float* space)
      : bfloat16_dot_(bfloat16_dot),
        entries_(k_size),
        k_size_(bfloat16_dot ? pair_count(k_size) : k_size),
        columns_(columns),
        space_(space) {
    for (int64_t j = 0; j < columns; j += kWidth) {
      pack_whole_panel(bfloat16_dot, b, k_size, {j, std::min(j + kWidth, columns)},
                       space + j * k_size_);
    }
  }

  // As the function `multiply`.
  template <class A, class Out, class Addend>
  void multiply(int64_t rows, const A& a, Out out, Addend addend, Upcoming upcoming) const {
    with_a(bfloat16_dot_, a, entries_,
           [&](const auto& fit) { run(rows, fit, out, addend, upcoming); });
  }

 private:
  template <class A, class Out, class Addend>
  void run(int64_t rows, const A& a, Out out, Addend addend, Upcoming upcoming) const {
    const int64_t steps = ceil_div(rows, kTileRows) * ceil_div(columns_, kWidth) * k_size_;
    const int64_t wanted = upcoming.bytes / sizeof(float), k_blocks = k_block_count(k_size_);
    const int64_t pace = ceil_div(wanted, std::max<int64_t>(steps, 1));
    int64_t fetched = 0;
    for (int64_t k_block = 0; k_block < k_blocks; ++k_block) {
      const Range k = partition(k_size_, k_block, k_blocks);
      const auto earlier = [&](int64_t i) -> const float* { return k_block ? out(i) : addend(i); };
      const int64_t band = round_up(kBandFloats / std::max<int64_t>(k.size(), 1), kWidth);
      for (int64_t begin = 0; begin < columns_; begin += band) {
        for_each_tile(rows, strided(a), k, bfloat16_dot_, out, earlier, [&](Tile& tile) {
          for (int64_t j = begin; j < std::min(begin + band, columns_); j += kWidth) {
            tile.ahead = static_cast<const float*>(upcoming.data) + fetched;
            tile.ahead_step = fetched < wanted ? pace : 0;
            fetched += tile.ahead_step * k.size();
            const int64_t width = std::min(kWidth, columns_ - j);
            const float* panel = space_ + j * k_size_ + packed_floats(k.begin, width);
            multiply_tile(tile, panel, k.size(), j, width);
          }
        });
      }
    }
  }

  static constexpr int64_t kWidth = kTileVectors * kLanes;
  static constexpr int64_t kBandFloats = 1 << 16;  // Panels that stay in L2 while the rows pass.

  bool bfloat16_dot_;
  int64_t entries_, k_size_, columns_;
  const float* space_;
};

}  // namespace fastrnn
