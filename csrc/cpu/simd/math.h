// Vector exp, sigmoid and tanh, good to a few units in the last place. NaN stays NaN.
#pragma once

#include "cpu/simd/vector.h"

namespace fastrnn {

// e^x = scale * (1 + fraction), where scale is a power of two.
struct SplitExp {
  Vec scale, fraction;
};

// For x in [-88, 88]. Below -87.7 the scale is zero.
FASTRNN_INLINE SplitExp split_exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits with the exponent's bias.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec rounded = x * 1.44269504f + kRounder;
  const Vec n = rounded - kRounder;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts.
  // A fit of (e^r - 1 - r) / r^2 on |r| <= ln 2 / 2, at Chebyshev nodes.
  const Vec r2 = r * r;
  const Vec p =
      (0.00139336439f * r2 + (0.00836317521f * r + 0.0416664667f)) * r2 + (0.166665763f * r + 0.5f);
  return {Vec(BitsVec(rounded) << 23), p * r2 + r};
}

#ifdef __AVX512F__
// 2^t. The instructions that split t and scale the result also cope with infinities.
FASTRNN_INLINE Vec exp2(Vec t, __mmask16 nonzero = -1) {
  const Vec f = _mm512_maskz_reduce_ps(-1, t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  // A minimax fit of 2^f on [0, 1), off by 8e-8 at most.
  const Vec p = ((0.00186713011f * f + 0.00901703022f) * f + 0.0557999132f) * f + 0.24016445f;
  return _mm512_maskz_scalef_ps(nonzero, (p * f + 0.693151312f) * f + 1.0f, t);
}

// Zero from -87 down.
FASTRNN_INLINE Vec exp(Vec x) {
  return exp2(x * 1.44269504f, _mm512_cmp_ps_mask(x, splat(-87), _CMP_NLE_UQ));
}

FASTRNN_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp2(x * -1.44269504f)); }
#else
// Zero from -88 down; saturates from 88 up.
FASTRNN_INLINE Vec exp(Vec x) {
  const auto [scale, fraction] = split_exp(min(splat(88), max(splat(-88), x)));
  return scale * fraction + scale;
}

FASTRNN_INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }
#endif

// Through e^2x - 1, which keeps its relative accuracy near zero.
FASTRNN_INLINE Vec tanh(Vec x) {
  const auto [scale, fraction] = split_exp(min(splat(20), max(splat(-20), x + x)));
  const Vec expm1 = scale * fraction + (scale - 1.0f);
  return expm1 / (expm1 + 2.0f);
}

// Treats denormals as zero on this thread while it lives. Gradients that fade over a long sequence
// end up there, and many processors handle them a hundred times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(mode()) { set_mode(saved_ | kFlush); }
  FlushDenormals(const FlushDenormals&) = delete;
  ~FlushDenormals() { set_mode(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR's FTZ and DAZ.
  static uint64_t mode() { return __builtin_ia32_stmxcsr(); }
  static void set_mode(uint64_t bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR's FZ.
  static uint64_t mode() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set_mode(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t mode() { return 0; }
  static void set_mode(uint64_t) {}
#endif
  uint64_t saved_;
};

}  // namespace fastrnn
