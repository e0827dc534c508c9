// One step of the decoder's attention, with a block for each sentence. Warps take turns at its
// source tokens: first for the scores, and then for a weighted sum, whose parts add up in a fixed
// order. Forward that is of the values; backward, of the keys by the gradients of the scores.
#include "cuda/decoder/decoder.cuh"
#include "cuda/rnn/operands.cuh"

namespace fastrnn::decoder {
namespace {

constexpr int kWarps = 16, kThreads = kWarps * kWarpSize;

// A warp loads a span of units of this many tokens at once.
constexpr int kTokens = 2, kPerLane = 8, kSpan = kPerLane * kWarpSize;

template <class T>
struct Span {
  T items[kPerLane];

  // A lane's units from `first` on, in a row of a [rows, hidden] tensor. Zeros unless `wanted`.
  FASTRNN_DEVICE static Span of(const void* tensor, int64_t row, int first, int hidden,
                                bool wanted = true) {
    const T* from = static_cast<const T*>(tensor) + row * hidden + first + lane();
    const int left = wanted ? hidden - first - lane() : 0;
    Span span;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      span.items[i] = i * kWarpSize < left ? from[i * kWarpSize] : T{};
    return span;
  }

  FASTRNN_DEVICE float dot(const Span& other) const {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) total += widen(items[i]) * widen(other.items[i]);
    return total;
  }
};

FASTRNN_DEVICE float sum_of_lanes(float value) {
#pragma unroll
  for (int bit = 1; bit < kWarpSize; bit *= 2) value += shuffle_xor(value, bit);
  return value;
}

// Writes keys . h for each source token, and backward also values . du.
template <class T, bool kBackward>
FASTRNN_DEVICE void score(const DecoderPass& p, int64_t row, Range source) {
  constexpr int kDots = kBackward ? 2 : 1;
  for (int64_t token = source.begin + warp(); token < source.end; token += kTokens * kWarps) {
    float dots[kDots][kTokens] = {};
    for (int first = 0; first < p.hidden; first += kSpan) {
#pragma unroll
      for (int d = 0; d < kDots; ++d) {
        const auto query = Span<T>::of(d ? p.grad_u : p.h, row, first, p.hidden);
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          const int64_t at = token + t * kWarps;
          dots[d][t] +=
              query.dot(Span<T>::of(d ? p.values : p.keys, at, first, p.hidden, at < source.end));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kDots * kTokens; ++i) {
      const float total = sum_of_lanes(dots[i / kTokens][i % kTokens]);
      const int64_t at = token + i % kTokens * kWarps;
      if (lane() == 0 && at < source.end) p.scores[i / kTokens * p.source_rows + at] = total;
    }
  }
}

// What each source token weighs in the sum. Every warp works that out for itself.
template <bool kBackward>
class Factors {
 public:
  FASTRNN_DEVICE Factors(const DecoderPass& p, Range source) {
    for (int64_t at = source.begin + lane(); at < source.end; at += kWarpSize) {
      peak_ = fmaxf(peak_, p.scores[at]);
    }
    peak_ = largest_in_lanes<1, 16>(peak_);
    float mass = 0;
    for (int64_t at = source.begin + lane(); at < source.end; at += kWarpSize) {
      const float term = exponential(p, at);
      mass += term;
      if (kBackward && term != 0) mean_ += term * p.scores[p.source_rows + at];
    }
    inverse_ = 1 / sum_of_lanes(mass);
    if (kBackward) mean_ = sum_of_lanes(mean_) * inverse_;
  }

  FASTRNN_DEVICE float of(const DecoderPass& p, int64_t at) const {
    const float term = exponential(p, at);
    const float rest = kBackward ? p.scores[p.source_rows + at] - mean_ : 1;
    return term == 0 ? 0 : term * inverse_ * rest;
  }

 private:
  FASTRNN_DEVICE float exponential(const DecoderPass& p, int64_t at) const {
    const float score = p.scores[at];
    return score == -INFINITY ? 0 : expf(score - peak_);
  }

  float peak_ = -INFINITY, mean_ = 0, inverse_;
};

// Writes the weighted sum to `total`, or backward adds it.
template <class T, bool kBackward>
FASTRNN_DEVICE void mix(const DecoderPass& p, Range source, float* total) {
  const Factors<kBackward> factors(p, source);
  float* parts = shared_memory<float>();  // [kWarps, kSpan].
  for (int first = 0; first < p.hidden; first += kSpan) {
    const int unit = first + thread_index();
    const bool adds = thread_index() < kSpan && unit < p.hidden;
    float sum = kBackward && adds ? total[unit] : 0, sums[kPerLane] = {};
    for (int64_t token = source.begin + warp(); token < source.end; token += kTokens * kWarps) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        const int64_t at = token + t * kWarps;
        const bool real = at < source.end;
        const auto span = Span<T>::of(kBackward ? p.keys : p.values, at, first, p.hidden, real);
        const float factor = factors.of(p, real ? at : token);
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) sums[i] += factor * widen(span.items[i]);
      }
    }
    if (first > 0) sync_block();  // The parts of the span before have been read.
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) parts[warp() * kSpan + i * kWarpSize + lane()] = sums[i];
    sync_block();
    if (!adds) continue;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += parts[w * kSpan + thread_index()];
    total[unit] = sum;
  }
}

// Makes du the sentence's column of its tile's operand, with a scale for each K tile.
template <int kHalves>
FASTRNN_DEVICE void send_grad_u(const DecoderPass& p, int place, int64_t row) {
  KTile<kHalves>* k_tiles = p.k_tiles_of<kHalves>(p.step, place / kTile) + p.unit_groups;
  for (int k_tile = warp(); k_tile < p.k_tiles; k_tile += kWarps) {
    const int unit = k_tile * kKTile + lane();
    const float value = unit < p.hidden ? load(p.grad_u, row * p.hidden + unit, p.dtype) : 0;
    const float scale = scale_for(largest_in_lanes<1, 16>(fabsf(value)));
    const Pair<kHalves> pair(value * scale, 0);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      auto* entries = reinterpret_cast<uint16_t*>(k_tiles[k_tile].matrices[half]);
      entries[lane() * kTile + place % kTile] = pair.words[half];
    }
    if (lane() == 0) k_tiles[k_tile].scales[place % kTile] = inverse_scale(scale);
  }
}

template <bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    decoder_attend(const __grid_constant__ DecoderPass p) {
  const int place = block_index();
  const Sequence sequence = p.scratch.sequences[place];
  const Range source = p.sources[place];
  wait_for_last_launch();
  if (sequence.steps <= p.step) return;
  const int64_t row = sequence.first_position + p.step;
  float* total = (kBackward ? p.scratch.carried_h : p.context) + int64_t{sequence.index} * p.hidden;
  with_type(p.dtype, [&]<class T>(T) {
    score<T, kBackward>(p, row, source);
    sync_block();
    mix<T, kBackward>(p, source, total);
  });
  if (kBackward) p.halves == 2 ? send_grad_u<2>(p, place, row) : send_grad_u<1>(p, place, row);
}

}  // namespace

void attend(const DecoderPass& pass, const Stream& stream) {
  Grid grid{pass.batch, kThreads, kWarps * kSpan * sizeof(float)};
  grid.overlaps = true;
  launch(pass.backward ? decoder_attend<true> : decoder_attend<false>, stream, grid, pass);
}

}  // namespace fastrnn::decoder
