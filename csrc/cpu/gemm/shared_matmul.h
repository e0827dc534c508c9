// Large matmuls that all threads share, each taking one block of the result.
#pragma once

#include "cpu/gemm/matmul.h"

namespace fastrnn {

// A thread's place in a grid over a result. Blocks are near square, to pack and read least.
class Block {
 public:
  Block(int64_t rows, int64_t columns, int rank, int threads) {
    for (int parts = 2; parts <= threads; ++parts) {
      if (threads % parts == 0 && parts * across_ * rows <= columns * threads) across_ = parts;
    }
    column_ = rank % across_;
    rows_ = partition(rows, rank / across_, threads / across_);
  }

  Range rows() const { return rows_; }

  // Of the result, or of one of several that lie side by side in it.
  Range columns(int64_t count) const { return partition_vectors(count, column_, across_); }

 private:
  int across_ = 1, column_;
  Range rows_;
};

// out = the sum over tokens t from `first` on of outer(a(t), b(t)). Skipped if out is null.
template <class B>
struct OuterSum {
  RowsOf<float> out;
  B b;
  int64_t columns, first;
};

template <class B>
OuterSum(RowsOf<float>, B, int64_t, int64_t) -> OuterSum<B>;

// A is transposed this many tokens at a time. Read in place, it would take
// another cache line at every step of the innermost loop, and cost a sixth of the rate.
constexpr int64_t kOuterTokens = 240;

// One block of several sums with the same `a`. `space` holds kOuterTokens floats for each row.
template <class... B>
void sum_outer_products(bool bfloat16_dot, const Block& block, RowsOf<float> a, int64_t tokens,
                        float* space, const OuterSum<B>&... sums) {
  if (!(sums.out.data || ...)) return;
  constexpr int64_t kRowsAtOnce = 64;
  const Range rows = block.rows();
  const int64_t k_blocks = std::max<int64_t>(ceil_div(tokens, kOuterTokens), 1);
  for (int64_t k_block = 0; k_block < k_blocks; ++k_block) {
    const Range part = partition(tokens, k_block, k_blocks);
    const int64_t stride = round_up(part.size(), kLanes);
    for (int64_t row = rows.begin; row < rows.end; row += kRowsAtOnce) {
      pack_panel(ByColumns{a}, {row, std::min(row + kRowsAtOnce, rows.end)}, part,
                 space + (row - rows.begin) * stride);
    }
    const auto add = [&](const auto& sum) {
      if (!sum.out.data) return;
      const Range columns = block.columns(sum.columns);
      const int64_t first = std::clamp(sum.first, part.begin, part.end);
      const auto out = rows_of(sum.out(rows.begin) + columns.begin, sum.out.stride);
      multiply(bfloat16_dot, rows.size(), columns.size(), part.end - first,
               ByRows{rows_of(space + first - part.begin, stride)},
               ByRows{[&](int64_t t) { return sum.b(first + t) + columns.begin; }}, out,
               [&](int64_t i) { return k_block ? out(i) : nullptr; });
    };
    (add(sums), ...);
  }
}

}  // namespace fastrnn
