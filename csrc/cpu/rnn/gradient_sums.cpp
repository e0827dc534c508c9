#include "cpu/rnn/gradient_sums.h"

#include "cpu/gemm/thin_matmuls.h"

namespace fastrnn {

void WeightGradient::prepare(int64_t tokens) const {
  if constexpr (kHasBFloat16Dot) {
    for (int gate = 0; pairs.data && gate < gates; ++gate) {
      pair_rows(dz.from(0, gate * hidden + units.begin), tokens, units.size(),
                {pairs.data + gate * units.size(), pairs.stride});
    }
  }
}

void WeightGradient::add(float* sum, bool fresh, int64_t tokens, int64_t width, Elements b,
                         int64_t b_stride, const int64_t* picks) const {
  if (!sum || width == 0 || (tokens == 0 && !fresh)) return;
  const uint32_t size = units.size(), gap = hidden - size;
  const auto weight_row = [=, this](int64_t i) {
    return units.begin + (gap ? i + uint32_t(i) / size * gap : i);
  };
  const auto out = [=](int64_t i) { return sum + weight_row(i) * width; };
  const auto earlier = [=](int64_t i) { return fresh ? nullptr : out(i); };
  b.visit([&]<class T>(const T* data) {
    const ByRows rows{Matrix<const T>{data, b_stride, picks}};
    if constexpr (std::is_same_v<T, float>) {
      if (tokens <= kMostOuterProducts) {
        for (int64_t first = units.begin; first < gates * hidden; first += hidden) {
          sum_few_outer_products(size, width, tokens, {dz.data + first, dz.stride}, rows.row,
                                 {sum + first * width, width}, !fresh);
        }
        return;
      }
    }
    if constexpr (kMayPair<ByRows<Matrix<const T>>>) {
      if (pairs.data) {
        return multiply(gates * size, width, pair_count(tokens),
                        Strided{rows_of(pairs.data, 1), pairs.stride}, b_pairs(rows, tokens), out,
                        earlier);
      }
    }
    const Strided transposed{[&](int64_t i) { return dz.data + weight_row(i); }, dz.stride};
    multiply(gates * size, width, tokens, transposed, rows, out, earlier);
  });
}

}  // namespace fastrnn
