// The order in which the CPU kernels visit a recurrent layer's tokens.
//
// Sequences are sorted longest first, so those still running at a step are a prefix. A sequence's
// *position* is its place in that order. They are assigned to *groups*, which never synchronise.
// A group runs its sequences in *waves* that step together, and a wave's steps in *chunks*, whose
// input and weight matmuls are done at once. So scratch memory grows with neither batch nor length.
#pragma once

#include <optional>
#include <span>

#include "common/rnn_layout.h"
#include "cpu/gemm/operands.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/offsets.h"
#include "cpu/simd/elements.h"

namespace fastrnn {

struct Sequence {
  int64_t index, length, first_row;
};

// Checks the layout, and answers which row each step of each sequence has.
class Sequences {
 public:
  Sequences(const RnnLayout& layout, bool cached) : layout_(layout), sorted_(layout.batch) {
    if (layout.offsets) require_offsets(layout.offsets, layout.batch, layout.rows);
    for (int64_t b = 0; b < layout.batch; ++b) sorted_.emplace_back(read_sequence(b));
    if (layout.batch_sizes) read_batch_sizes();
    for (const Sequence& sequence : sorted_) {
      require_in_bounds(0 <= sequence.length && sequence.length <= layout.steps);
      tokens_ += sequence.length;
    }
    require_in_bounds(!layout.batch_sizes || tokens_ == layout.rows);
    require_in_bounds(!cached || tokens_ <= layout.cached_tokens);
    const auto longer = [](const Sequence& a, const Sequence& b) { return a.length > b.length; };
    if (!std::ranges::is_sorted(sorted_, longer)) std::ranges::stable_sort(sorted_, longer);
    if (cached || layout.batch_sizes) count_steps();
  }

  const Sequence& operator[](int64_t position) const { return sorted_[position]; }
  int64_t tokens() const { return tokens_; }
  int64_t longest() const { return layout_.batch ? sorted_[0].length : 0; }

  int64_t row(const Sequence& sequence, int64_t step, bool reversed) const {
    const int64_t time = reversed ? sequence.length - 1 - step : step;
    if (layout_.batch_sizes) return sequence.first_row + (*step_starts_)[time];
    return sequence.first_row + time * (layout_.offsets ? 1 : layout_.time_stride);
  }

  // Whether the state is zeroed before this step.
  bool is_reset(const Sequence& sequence, int64_t step, bool reversed) const {
    if (!layout_.resets || (reversed && step == 0)) return false;
    return layout_.resets[row(sequence, step - reversed, reversed)];
  }

  // A token's place in a direction's cache, which does not depend on the thread count.
  int64_t cache_index(int64_t position, int64_t step) const {
    return (*step_starts_)[step] + position;
  }

  // Zeroes the padding rows of `data`, which is [rows, width], for one part of the sequences.
  void zero_padding(Elements data, int64_t width, int part, int parts) const {
    if (!data || !layout_.lengths) return;
    for (int64_t position = part; position < layout_.batch; position += parts) {
      for (int64_t time = sorted_[position].length; time < layout_.steps; ++time) {
        memset((data + row(sorted_[position], time, false) * width).as<char>(), 0,
               data.bytes(width));
      }
    }
  }

 private:
  // The lengths of packed sequences come later.
  Sequence read_sequence(int64_t b) const {
    if (const int64_t* offsets = layout_.offsets)
      return {b, offsets[b + 1] - offsets[b], offsets[b]};
    if (layout_.batch_sizes) return {b, 0, b};
    return {b, layout_.lengths ? layout_.lengths[b] : layout_.steps, b * layout_.batch_stride};
  }

  void read_batch_sizes() {
    int64_t running = layout_.batch;
    for (int64_t time = 0; time <= layout_.steps; ++time) {
      const int64_t size = time < layout_.steps ? layout_.batch_sizes[time] : 0;
      require_in_bounds(0 <= size && size <= running);
      while (running > size) sorted_[--running].length = time;
    }
  }

  void count_steps() {
    step_starts_.emplace(longest());
    for (int64_t step = 0, start = 0, running = layout_.batch; step < longest(); ++step) {
      while (sorted_[running - 1].length <= step) --running;
      step_starts_->emplace_back(start);
      start += running;
    }
  }

  const RnnLayout& layout_;
  SmallArray<Sequence, 64> sorted_;
  std::optional<SmallArray<int64_t, 64>> step_starts_;  // Tokens in all earlier steps.
  int64_t tokens_ = 0;
};

constexpr int64_t kWaveSequences = 144, kChunkTokens = 384;

// Sequences that step together.
struct Wave {
  explicit Wave(const Sequences& sequences) : sequences(sequences) {}

  const Sequences& sequences;
  int64_t size = 0;
  int64_t positions[kWaveSequences];

  int64_t position(int64_t i) const { return positions[i]; }
  const Sequence& operator[](int64_t i) const { return sequences[positions[i]]; }
};

// Assigns the positions to the groups, and calls body(wave) for those of `group`. Rounds go back
// and forth, so that no group always gets the longest sequence. Neighbouring positions have
// neighbouring rows, and two cores would fight over the cache lines of narrow ones, so those are
// assigned in runs.
template <class Body>
void for_each_wave(const Sequences& sequences, const RnnLayout& layout, int group, int groups,
                   Body body) {
  constexpr int64_t kRunUnits = 256, kFewestRounds = 4;
  const int64_t each = layout.batch / groups, batch = layout.batch;
  const bool equal = sequences.tokens() == batch * sequences.longest();
  const int64_t rounds =
      equal ? 1 : std::min(each, std::max(each * layout.hidden_size / kRunUnits, kFewestRounds));
  // The last round assigns what is left over.
  const auto run = [&](int64_t round) -> Range {
    const Range places = round < rounds ? partition(each, round, rounds) : Range{each, each + 1};
    const int64_t first =
        places.begin * groups + (round % 2 ? groups - 1 - group : group) * places.size();
    return {std::min(first, batch), std::min(first + places.size(), batch)};
  };
  const int64_t count = each + run(rounds).size(), waves = ceil_div(count, kWaveSequences);
  if (count == 0) return;
  Wave wave(sequences);
  int64_t full = partition(count, 0, waves).size();
  for (int64_t round = 0, done = 0; round <= rounds; ++round) {
    for (auto [position, end] = run(round); position < end; ++position) {
      wave.positions[wave.size++] = position;
      if (wave.size < full) continue;
      body(wave);
      full = partition(count, ++done, waves).size();
      wave.size = 0;
    }
  }
}

// One step of a chunk. Sequence i < running of the wave is the chunk's token first_token + i.
struct Step {
  int64_t number, first_token, running;
};

// Whole steps of a wave, in the order in which they are visited.
class Chunk {
 public:
  // The most tokens that a chunk can hold.
  static int64_t capacity(const Sequences& sequences, int64_t wave_size) {
    return std::min(sequences.tokens(), kChunkTokens + wave_size);
  }

  Chunk(Arena& arena, int64_t capacity)
      : steps_(arena.take<Step>(capacity)), rows_(arena.take<int64_t>(capacity)) {}

  std::span<const Step> steps() const { return {steps_, size_t(step_count_)}; }
  int64_t tokens() const { return tokens_; }

  // Of each token, in x and out.
  const int64_t* rows() const { return rows_; }

  // The tokens' rows in `data`, whose rows are `stride` elements apart.
  template <class T>
  Matrix<T> rows_in(T* data, int64_t stride) const {
    return {data, stride, rows_};
  }

  // Becomes each chunk of `wave` in turn and calls body(), from the first step or from the last.
  template <class Body>
  void walk(const Wave& wave, bool reversed, bool from_last_step, Body body) {
    int64_t left = 0, running = from_last_step ? 0 : wave.size;
    for (int64_t i = 0; i < wave.size; ++i) left += wave[i].length;
    for (int64_t step = from_last_step ? wave[0].length - 1 : 0; left > 0; left -= tokens_) {
      // Chunks of equal size, since each one pays for packing the input weights.
      const int64_t goal = ceil_div(left, ceil_div(left, kChunkTokens));
      for (tokens_ = step_count_ = 0; tokens_ < goal; step += from_last_step ? -1 : 1) {
        while (running < wave.size && wave[running].length > step) ++running;
        while (wave[running - 1].length <= step) --running;
        steps_[step_count_++] = {step, tokens_, running};
        for (int64_t i = 0; i < running; ++i) {
          rows_[tokens_++] = wave.sequences.row(wave[i], step, reversed);
        }
      }
      body();
    }
  }

 private:
  Step* steps_;
  int64_t* rows_;
  int64_t step_count_ = 0, tokens_ = 0;
};

}  // namespace fastrnn
