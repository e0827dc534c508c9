#include "cpu/rnn/gradient_sums.h"

#include "cpu/gemm/thin_matmuls.h"

namespace fastrnn {
namespace {

constexpr int64_t kNarrow = kLanes / 2, kMostTokens = kChunkTokens + kWaveSequences;

// For a b of at most kNarrow columns, which would leave most lanes idle: finds dW^T = b^T dz.
template <class T>
void add_narrow(const WeightGradient& gradient, float* sum, bool fresh, int64_t tokens,
                int64_t width, Matrix<const T> b) {
  float transposed[kNarrow][kMostTokens], terms[kNarrow][kPanel];
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t j = 0; j < width; ++j) transposed[j][token] = widen(b(token)[j]);
  }
  for (int gate = 0; gate < gradient.gates; ++gate) {
    for (int64_t unit = gradient.units.begin; unit < gradient.units.end; unit += kPanel) {
      const int64_t first = gate * gradient.hidden + unit;
      const int64_t count = std::min<int64_t>(gradient.units.end - unit, kPanel);
      // dz's rows are padded, so whole vectors can be read from anywhere in them.
      multiply_in_place(width, round_up(count, kLanes), tokens, {transposed[0], kMostTokens},
                        {gradient.dz.data + first, gradient.dz.stride}, {terms[0], kPanel}, {});
      for (int64_t i = 0; i < count; ++i) {
        float* row = sum + (first + i) * width;
        for (int64_t j = 0; j < width; ++j) row[j] = terms[j][i] + (fresh ? 0 : row[j]);
      }
    }
  }
}

}  // namespace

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
    if (width <= kNarrow && tokens >= kManyRows) {
      return add_narrow(*this, sum, fresh, tokens, width, rows.row);
    }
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
