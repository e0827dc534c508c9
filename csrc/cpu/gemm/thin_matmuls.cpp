#include "cpu/gemm/thin_matmuls.h"

namespace fastrnn {
namespace {

template <int K>
void outer_products(int64_t rows, int64_t columns, RowsOf<const float> a, Matrix<const float> b,
                    RowsOf<float> out, bool add) {
  const float* from[K + 1];
  for (int k = 0; k < K; ++k) from[k] = b(k);
  for (int64_t i = 0; i < rows; ++i) {
    Vec factors[K + 1];
    for (int k = 0; k < K; ++k) factors[k] = splat(a(k)[i]);
    float* to = out(i);
    const auto write = [&](int64_t j, int64_t count) __attribute__((always_inline)) {
      Vec sum = add ? load(to + j, count) : Vec{};
      for (int k = 0; k < K; ++k) sum += factors[k] * load(from[k] + j, count);
      store(to + j, sum, count);
    };
    int64_t j = 0;
    for (; j + kLanes <= columns; j += kLanes) write(j, kLanes);
    if (j < columns) write(j, columns - j);
  }
}

}  // namespace

void multiply_in_place(int64_t rows, int64_t columns, int64_t k_size, Matrix<const float> a,
                       RowsOf<const float> b, Matrix<float> out, Matrix<const float> addend) {
  // B is read a run of rows at a time, while the first tiles fetch the next run.
  constexpr int64_t kRun = 64, kLineFloats = 16;
  const int64_t whole = columns / kLanes * kLanes, run = whole <= kPanel ? kBlockK : kRun;
  float* const rest = packing_space();  // Whole vectors of the last columns would leave B.
  for (int64_t first = 0; first < k_size; first += run) {
    const Range k{first, std::min(first + run, k_size)};
    if (whole < columns) pack_panel(ByRows{b}, k, {whole, columns}, rest);
    const auto earlier = [&](int64_t i) -> const float* { return first ? out(i) : addend(i); };
    const float *ahead = b(k.end), *ahead_end = b(std::min(k.end + run, k_size));
    for_each_tile(rows, strided(ByRows{a}), k, false, out, earlier, [&](Tile& tile) {
      for (int64_t j = 0; j < whole; j += kPanel) {
        tile.ahead = ahead;
        tile.ahead_step = ahead < ahead_end ? kLineFloats : 0;
        ahead += tile.ahead_step * k.size();
        multiply_tile(tile, b(first) + j, b.stride, k.size(), j,
                      std::min<int64_t>(whole - j, kPanel));
      }
      if (whole < columns) multiply_tile(tile, rest, k.size(), whole, columns - whole);
    });
  }
}

void sum_few_outer_products(int64_t rows, int64_t columns, int k_size, RowsOf<const float> a,
                            Matrix<const float> b, RowsOf<float> out, bool add) {
  constexpr decltype(&outer_products<0>) kByK[kMostOuterProducts + 1] = {
      outer_products<0>, outer_products<1>, outer_products<2>, outer_products<3>,
      outer_products<4>};
  kByK[k_size](rows, columns, a, b, out, add);
}

}  // namespace fastrnn
