// The innermost loop of every CPU matmul: a tile of results held in registers.
#include "cpu/gemm/matmul.h"

#include <array>

#include "common/args.h"

namespace fastrnn {
namespace {

// `width` covers more than Vectors - 1 vectors, and the panel's rows are `stride` floats apart.
template <bool BFloat16Dot, int Rows, int Vectors>
void fixed_tile(const Tile& tile, const float* panel, int64_t stride, int64_t k_size,
                int64_t column, int width) {
  Vec sums[Rows][Vectors];
  const float* a[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    a[i] = tile.a[i];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      sums[i][j] = Vec{};
      if (j * kLanes % 16 == 0) __builtin_prefetch(tile.out[i] + column + j * kLanes, 1);
    }
  }
  const int64_t step = tile.a_step, ahead_step = tile.ahead_step;
  const float* ahead = tile.ahead;
  for (int64_t k = 0, end = k_size * step; k != end; k += step, panel += stride) {
    __builtin_prefetch(ahead, 0, 2);
    ahead += ahead_step;
    Vec b[Vectors];
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) b[j] = load(panel + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec factor = splat(a[i][k]);
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        if constexpr (BFloat16Dot) {
          sums[i][j] = add_pair_products(sums[i][j], factor, b[j]);
        } else {
          sums[i][j] += factor * b[j];
        }
      }
    }
  }
  constexpr int kLast = (Vectors - 1) * kLanes;
  if (tile.addend[0]) {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float* addend = tile.addend[i] + column;
#pragma GCC unroll 4
      for (int j = 0; j < Vectors - 1; ++j) sums[i][j] += load(addend + j * kLanes);
      sums[i][Vectors - 1] += load(addend + kLast, width - kLast);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    float* out = tile.out[i] + column;
#pragma GCC unroll 4
    for (int j = 0; j < Vectors - 1; ++j) store(out + j * kLanes, sums[i][j]);
    store(out + kLast, sums[i][Vectors - 1], width - kLast);
  }
}

// Short tiles have registers to spare, and need the whole panel's sums to hide the FMA latency.
constexpr int widest(int rows) { return rows <= 2 ? kPanelVectors : kTileVectors; }

template <bool BFloat16Dot>
constexpr auto kFixedTiles = []<int... I>(std::integer_sequence<int, I...>) {
  constexpr int n = kPanelVectors;
  return std::array{fixed_tile<BFloat16Dot, I / n + 1, std::min(I % n + 1, widest(I / n + 1))>...};
}(std::make_integer_sequence<int, kTileRows * kPanelVectors>{});

}  // namespace

float* packing_space() {
  alignas(64) thread_local float space[kPackingFloats];
  return space;
}

void multiply_tile(const Tile& tile, const float* panel, int64_t stride, int64_t k_size,
                   int64_t column, int width) {
  const int most = widest(tile.rows) * kLanes;
  const auto& tiles = tile.bfloat16_dot ? kFixedTiles<kHasBFloat16Dot> : kFixedTiles<false>;
  for (int done = 0; done < width; done += most) {
    const int part = std::min(width - done, most);
    const auto fixed = tiles[(tile.rows - 1) * kPanelVectors + (part - 1) / kLanes];
    fixed(tile, panel + done, stride, k_size, column + done, part);
  }
}

FASTRNN_KERNEL(has_bfloat16_dot) { return uses_bfloat16_dot(DType::kBFloat16); }

}  // namespace fastrnn
