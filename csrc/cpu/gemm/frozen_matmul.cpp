// Rounds rows to a format, and multiplies register tiles of them by panels of four strips.
#include "cpu/gemm/frozen_matmul.h"

#include <array>
#include <bit>

#include "common/args.h"
#include "cpu/gemm/frozen_dots.h"

namespace fastrnn {
namespace {

constexpr int kStripVectors = kStrip / kLanes, kPanelStrips = 4;
constexpr int kMostRows = kLanes == 4 ? 5 : 6;

template <class Dot>
constexpr int most_rows() {
  return std::min(Dot::kSums / kStripVectors, kMostRows);
}

template <class Dot>
constexpr int most_strips(int rows) {
  return std::bit_floor(unsigned(std::clamp(Dot::kSums / (rows * kStripVectors), 1, kPanelStrips)));
}

// a * b, rounded. The compiler would fuse it with a later addition in some places and not others.
FASTRNN_INLINE Vec product(Vec a, float b) {
  Vec v = a * b;
#if defined(__x86_64__)
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm("" : "+w"(v));
#else
  asm("" : "+m"(v));
#endif
  return v;
}

struct Panel {
  const float* data;
  int64_t stride, lines;  // From strip to strip, and of weights in each.
  int64_t column, width;  // Of its results. Only the last strip may be short.
  const float* ahead;     // One line from here on is fetched for each that is multiplied,
  int64_t ahead_step;     // unless this is zero.
};

template <class Dot, int Rows, int Strips>
void multiply_tile(const Term* terms, const Panel& panel) {
  using Sum = typename Dot::Sum;
  constexpr int kVectors = Strips * kStripVectors, kWords = Dot::kRowWords;
  const int64_t stride = panel.stride, ahead_step = panel.ahead_step;
  const auto vector = [=](const float* line, int j) __attribute__((always_inline)) {
    return load(line + j / kStripVectors * stride + j % kStripVectors * kLanes);
  };
  Sum sums[Rows][kVectors];
  const float* rows[Rows];
#pragma GCC unroll 16
  for (int j = 0; j < kVectors; ++j) {
    Sum first{};
    if constexpr (Dot::kZeroPoint) first = Sum(BitsVec(vector(panel.data, j)) * -Dot::kZeroPoint);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      sums[i][j] = first;
      if constexpr (Dot::kLosesNegatives) sums[i][j] += terms[i].negatives;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) rows[i] = terms[i].words;

  const float *line = panel.data + header_lines(Dot::kFormat) * kStrip, *ahead = panel.ahead;
  for (int64_t k = 0, end = panel.lines * kWords; k != end; k += kWords, line += kStrip) {
    if constexpr (Rows > 2) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += ahead_step;
    }
#pragma GCC unroll 4
    for (int p = 0; p < Dot::kParts; ++p) {
      // The shorter side of the tile stays in registers while the longer one passes.
      constexpr bool kTall = Rows >= kVectors;
#pragma GCC unroll 16
      for (int outer = 0; outer < (kTall ? Rows : kVectors); ++outer) {
#pragma GCC unroll 8
        for (int inner = 0; inner < (kTall ? kVectors : Rows); ++inner) {
          const int i = kTall ? outer : inner, j = kTall ? inner : outer;
          sums[i][j] = Dot::add(sums[i][j], rows[i] + k + p, Dot::part(vector(line, j), p));
        }
      }
      // Keeps the compiler from holding the words for the next part, which would spill sums.
      if constexpr (Dot::kParts > 1 && Rows > 2) asm("" : "+r"(line));
    }
  }

  // In order, since a second term adds to the result of the first.
  const int64_t column = panel.column, width = panel.width;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    const Term term = terms[i];
#pragma GCC unroll 16
    for (int j = 0; j < kVectors; ++j) {
      const int64_t at = column + j * kLanes;
      const int64_t count = j < kVectors - kStripVectors ? kLanes : width - j * kLanes;
      if (kStripVectors > 1 && count <= 0) break;
      const Vec addend = term.addend ? load(term.addend + at, count) : Vec{};
      Vec result = __builtin_convertvector(sums[i][j], Vec);
      if constexpr (Dot::kFormat == WeightFormat::kInt8) {
        result = product(result * vector(panel.data + kStrip, j), term.scale);
      }
      store(term.out + at, result + addend, count);
    }
  }
}

// The room for one term: an odd number of cache lines, so that rows do not share cache sets.
template <class Dot>
int64_t row_words(int64_t depth) {
  return (ceil_div(weight_lines(Dot::kFormat, depth) * Dot::kRowWords, kStrip) | 1) * kStrip;
}

FASTRNN_INLINE int32_t sum_of(BitsVec v) {
  const auto add = [](Vec a, Vec b) { return Vec(BitsVec(a) + BitsVec(b)); };
  return bit_cast<int32_t>(reduce(Vec(v), add));
}

// Writes the whole numbers entries(k) as a term's words. Returns the sum of their magnitudes.
template <class Dot, class Entries>
FASTRNN_INLINE int32_t put_term(Term& term, float* words, int64_t depth, Entries entries) {
  BitsVec sizes{}, total{};  // Unsigned, since a row with NaN overflows them.
  for (int64_t k = 0; k < depth; k += kLanes) {
    const Vec values = entries(k);
    const BitsVec whole = BitsVec(__builtin_convertvector(values, IntVec));
    Dot::put(words, k, values);
    sizes += IntVec(whole) < 0 ? -whole : whole, total += whole;
  }
  if constexpr (Dot::kLosesNegatives) term.negatives = sum_of((sizes - total) >> 1);
  return sum_of(sizes);
}

template <class Dot, class T>
FASTRNN_INLINE int quantise_row(const FrozenMatrix& matrix, const T* row, float* words,
                                Term* terms) {
  constexpr float kTiny = 0x1p-100f, kRounder = 0x1.8p23f, kFiner = 254;
  constexpr int kWidestRange = 12;
  const int64_t depth = matrix.depth;
  // As integers, NaN is the largest of all. It then reaches every result through the scale.
  const auto larger = [](Vec a, Vec b) {
    return Vec(IntVec(a) > IntVec(b) ? IntVec(a) : IntVec(b));
  };
  Vec peaks = splat(kTiny);
  IntVec nonzero{};
  for (int64_t k = 0; k < depth; k += kLanes) {
    const IntVec sizes = IntVec(load(row + k, depth - k)) & 0x7fffffff;
    peaks = larger(peaks, Vec(sizes));
    nonzero -= sizes > 0;
  }
  const float peak = reduce(peaks, larger), inverse = 127 / peak;
  const auto rounded = [](Vec v) { return v + kRounder - kRounder; };
  const auto steps = [=](int64_t k) { return product(load(row + k, depth - k), inverse); };
  terms[0].scale = peak / 127 + (peak - peak);  // Infinity becomes NaN too.
  const int64_t total =
      put_term<Dot>(terms[0], words, depth, [=](int64_t k) { return rounded(steps(k)); });
  if (!(peak > (matrix.raw ? kTiny : 1))) return 1;
  if (total * kWidestRange >= 127 * sum_of(BitsVec(nonzero))) return 1;
  words += row_words<Dot>(depth);
  terms[1] = {words, terms[0].scale / kFiner, 0, terms[0].out, terms[0].out};
  put_term<Dot>(terms[1], words, depth,
                [=](int64_t k) { return rounded(product(steps(k) - rounded(steps(k)), kFiner)); });
  return 2;
}

// Completes terms[0], whose words go to `words`, and returns the number of terms.
template <class Dot>
int round_row(const FrozenMatrix& matrix, Elements row, float* words, Term* terms) {
  return row.visit([&, depth = matrix.depth]<class T>(const T* entries) {
    if constexpr (Dot::kFormat == WeightFormat::kInt8) {
      return quantise_row<Dot>(matrix, entries, words, terms);
    } else if constexpr (Dot::kFormat == WeightFormat::kFloat32 && std::is_same_v<T, float>) {
      terms->words = entries;
    } else {
      for (int64_t k = 0; k < depth; k += kLanes) Dot::put(words, k, load(entries + k, depth - k));
    }
    return 1;
  });
}

// What a matmul needs of a dot.
struct Routines {
  int (*round_row)(const FrozenMatrix&, Elements, float*, Term*);
  int64_t (*row_words)(int64_t);
  int most_rows;
  struct Tile {
    void (*multiply)(const Term*, const Panel&);
    int strips;
  };
  std::array<Tile, kMostRows * kPanelStrips> tiles;  // By rows, and then by the strips that remain.
};

template <class Dot, int Index>
constexpr Routines::Tile tile_at() {
  constexpr int rows = std::min(Index / kPanelStrips + 1, most_rows<Dot>());
  constexpr int strips = std::min(Index % kPanelStrips + 1, most_strips<Dot>(rows));
  return {multiply_tile<Dot, rows, strips>, strips};
}

template <class Dot>
constexpr Routines kRoutines = []<int... I>(std::integer_sequence<int, I...>) {
  return Routines{round_row<Dot>, row_words<Dot>, most_rows<Dot>(), {tile_at<Dot, I>()...}};
}(std::make_integer_sequence<int, kMostRows * kPanelStrips>{});

using Choice = std::array<const Routines*, 3>;  // By format.

template <class Native, class Plain>
const Routines* choose(bool native) {
  if constexpr (std::is_base_of_v<Plain, Native>) {
    return &kRoutines<Plain>;
  } else {
    return native && Native::available() ? &kRoutines<Native> : &kRoutines<Plain>;
  }
}

Choice choose_all(bool native) {
  return {&kRoutines<Float32Dot>, choose<NativeBFloat16Dot, WidenedBFloat16Dot>(native),
          choose<NativeInt8Dot, PlainInt8Dot>(native)};
}

Choice& chosen() {
  static Choice choice = choose_all(true);
  return choice;
}

// For tests: with `native` false, this build runs as on a processor without dot instructions.
// Returns a bit for each format that now uses one.
FASTRNN_KERNEL(choose_frozen_dots) {
  const Choice now = chosen() = choose_all(args["native"]), plain = choose_all(false);
  return (now[1] != plain[1]) << 1 | (now[2] != plain[2]) << 2;
}

}  // namespace

void FrozenMatmul::add_row(const FrozenMatrix& matrix, Elements row, float* out,
                           const float* addend) {
  const Routines& routines = *chosen()[int(matrix.format)];
  terms_[count_] = {words_ + used_, 1, 0, out, addend};
  const int terms = routines.round_row(matrix, row, words_ + used_, terms_ + count_);
  count_ += terms;
  used_ += terms * routines.row_words(matrix.depth);
}

void FrozenMatmul::multiply(const FrozenMatrix& matrix, Range columns, bool descending) const {
  const Routines& routines = *chosen()[int(matrix.format)];
  const int64_t stride = strip_lines(matrix.format, matrix.depth) * kStrip;
  const int64_t strips = ceil_div(columns.size(), kStrip), panels = ceil_div(strips, kPanelStrips);
  const int64_t lines = weight_lines(matrix.format, matrix.depth);
  const float* data = matrix.data + columns.begin / kStrip * stride;
  // Tiles differ in height by one at most.
  const int tiles = ceil_div(count_, routines.most_rows), low = count_ / std::max(tiles, 1);
  for (int64_t p = 0; p < panels; ++p) {
    const int64_t first = (descending ? panels - 1 - p : p) * kPanelStrips;
    const int64_t end = std::min(first + kPanelStrips, strips);
    const int64_t next = first + (descending ? -kPanelStrips : kPanelStrips);
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int rows = low + (tile < count_ - low * tiles);
      // The first few tiles each fetch a strip of the next panel, which may be in main memory.
      bool fetches = tiles > 1 && tile < kPanelStrips && next >= 0 && next + tile < strips;
      for (int64_t strip = first; strip < end; fetches = false) {
        const Panel panel{data + strip * stride,
                          stride,
                          lines,
                          strip * kStrip,
                          columns.size() - strip * kStrip,
                          data + (fetches ? next + tile : strip) * stride,
                          fetches ? kStrip : 0};
        const Routines::Tile& routine = routines.tiles[(rows - 1) * kPanelStrips + end - strip - 1];
        routine.multiply(terms_ + row, panel);
        strip += routine.strips;
      }
      row += rows;
    }
  }
}

}  // namespace fastrnn
