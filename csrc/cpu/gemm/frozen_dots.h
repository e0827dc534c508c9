// The innermost instructions of a frozen matmul, for each format and kind of processor.
//
// A dot takes a word of weights in kParts parts. For each such word, a row has kRowWords.
//
//   Sum, kSums                 The accumulator, and how many fit in registers beside the operands.
//   part(words, p)             Part p of a vector of words.
//   add(sum, factors, part)    Adds their products. `factors` are a row's words for that part.
//   put(to, k, values)         Writes a row's entries from k on. For int8 they are whole numbers.
//   kZeroPoint                 What `put` adds to each, for an instruction that wants it unsigned.
//   kLosesNegatives            Whether a sum falls short by the size of each negative entry.
//
// Instructions beyond the build's own are in assembly, so the compiler cannot use them elsewhere.
// Volatile assembly also fixes a tile's order: left alone, GCC spills its sums.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "common/weight_format.h"
#include "cpu/gemm/bfloat16_dot.h"

namespace fastrnn {

template <WeightFormat Format, class SumType, int Parts, int RowWords = Parts>
struct DotOf {
  using Sum = SumType;
  static constexpr WeightFormat kFormat = Format;
  static constexpr int kParts = Parts, kRowWords = RowWords;
  static constexpr int kSums = kRegisters * 3 / 4, kZeroPoint = 0;
  static constexpr bool kLosesNegatives = false;

  static FASTRNN_INLINE Vec part(Vec words, int) { return words; }
};

template <WeightFormat Format>
struct FloatDot : DotOf<Format, Vec, entries_per_word(Format)> {
  static FASTRNN_INLINE Vec add(Vec sum, const float* factors, Vec part) {
#ifdef __FMA__
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(splat(*factors)), "v"(part));
    return sum;
#else
    return sum + splat(*factors) * part;
#endif
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) { store(to + k, values); }
};

using Float32Dot = FloatDot<WeightFormat::kFloat32>;

struct WidenedBFloat16Dot : FloatDot<WeightFormat::kBFloat16> {
  static FASTRNN_INLINE Vec part(Vec words, int p) {
    return Vec(p ? BitsVec(words) & 0xffff0000 : BitsVec(words) << 16);
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) {
    store(to + k, Vec(bfloat16_bits(values) << 16));
  }
};

#ifdef __AVX512F__
struct NativeBFloat16Dot : DotOf<WeightFormat::kBFloat16, Vec, 1> {
  static bool available() { return uses_bfloat16_dot(DType::kBFloat16); }
  static FASTRNN_INLINE Vec add(Vec sum, const float* factors, Vec part) {
    return add_pair_products(sum, splat(*factors), part);
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) {
    const Vec rounded = round_both(values, values);
    memcpy(to + k / 2, &rounded, sizeof rounded / 2);
  }
};
#else
struct NativeBFloat16Dot : WidenedBFloat16Dot {
  static bool available() { return false; }
};
#endif

using ByteVec = int8_t __attribute__((vector_size(16)));

// Its first kLanes bytes are these whole numbers, from -127 to 127.
FASTRNN_INLINE ByteVec as_bytes(Vec values) {
  const IntVec whole = __builtin_convertvector(values, IntVec);
#if defined(__AVX512F__)
  return __builtin_convertvector(whole, ByteVec);
#elif defined(__AVX2__)
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(whole)),
                                         _mm256_extracti128_si256(__m256i(whole), 1));
  return ByteVec(_mm_packs_epi16(halves, halves));
#else
  return ByteVec{int8_t(whole[0]), int8_t(whole[1]), int8_t(whole[2]), int8_t(whole[3])};
#endif
}

#ifdef __AVX2__
// `vpmaddubsw` multiplies unsigned bytes by signed ones, and adds pairs of products in 16 bits.
// With a zero point that sum would saturate. So it gets |x|, and where x < 0 the complement of w,
// which is -w - 1. A pair is then within 2 * 127 * 128. A row's words are |x| and the sign masks.
struct PlainInt8Dot : DotOf<WeightFormat::kInt8, IntVec, 1, 2> {
  static constexpr int kSums = kRegisters * 5 / 8;
  static constexpr bool kLosesNegatives = true;

  static FASTRNN_INLINE IntVec add(IntVec sum, const float* factors, Vec part) {
    Vec pairs;
    asm volatile(
        "vxorps %3, %4, %1\n\tvpmaddubsw %1, %2, %1\n\tvpmaddwd %5, %1, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(splat(factors[0])), "v"(splat(factors[1])), "v"(part), "v"(IntVec{} + 0x10001));
    return sum;
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) {
    const ByteVec bytes = as_bytes(values);
    const __m128i sizes = _mm_abs_epi8(__m128i(bytes)), signs = __m128i(bytes < 0);
    const __m128i words[] = {_mm_unpacklo_epi32(sizes, signs), _mm_unpackhi_epi32(sizes, signs)};
    memcpy(to + k / 2, words, 2 * kLanes);
  }
};
#else
struct PlainInt8Dot : FloatDot<WeightFormat::kInt8> {
  static FASTRNN_INLINE Vec part(Vec words, int p) {
    return __builtin_convertvector(IntVec(BitsVec(words) << (24 - 8 * p)) >> 24, Vec);
  }
};
#endif

#if defined(__AVX2__) || (defined(__aarch64__) && defined(__linux__))
// VNNI, or Arm's dot product. Both sum in 32 bits, and wrap.
struct NativeInt8Dot : DotOf<WeightFormat::kInt8, IntVec, 1> {
  static constexpr int kZeroPoint = kLanes > 4 ? 128 : 0;

  static bool available() {
#if defined(__AVX512F__)
    return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;  // AVX-VNNI.
#else
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  }
  static FASTRNN_INLINE IntVec add(IntVec sum, const float* factors, Vec part) {
    const Vec factor = splat(*factors);
#if defined(__AVX512F__)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(factor), "v"(part));
#elif defined(__AVX2__)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(factor), "x"(part));
#else
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
        : "+w"(sum)
        : "w"(factor), "w"(part));
#endif
    return sum;
  }
  static FASTRNN_INLINE void put(float* to, int64_t k, Vec values) {
    const ByteVec bytes = as_bytes(values) ^ int8_t(kZeroPoint);
    memcpy(to + k / 4, &bytes, kLanes);
  }
};
#else
struct NativeInt8Dot : PlainInt8Dot {
  static bool available() { return false; }
};
#endif

}  // namespace fastrnn
