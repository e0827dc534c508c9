// The order in which the CPU kernels visit an LSTM layer's tokens.
//
// Sequences are ranked longest first, so those still running at a step are a prefix. They are
// dealt to groups, which run them in waves; a wave is cut in time into chunks, whose input and
// weight products are done at once. Scratch memory therefore grows with neither batch nor length.
#pragma once

#include <span>
#include <vector>

#include "common/rnn_layout.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/offsets.h"
#include "cpu/simd/elements.h"

namespace fastrnn {

struct Sequence {
  int64_t index, length, first_row;
};

// Checks the layout, and answers where each step of each sequence lies.
class Sequences {
 public:
  Sequences(const RnnLayout& layout, bool cached) : layout_(layout), ranked_(layout.batch) {
    if (layout.offsets) require_offsets(layout.offsets, layout.batch, layout.rows);
    for (int64_t b = 0; b < layout.batch; ++b) {
      if (layout.offsets) {
        ranked_[b] = {b, layout.offsets[b + 1] - layout.offsets[b], layout.offsets[b]};
      } else if (layout.batch_sizes) {
        ranked_[b] = {b, 0, b};
      } else {
        ranked_[b] = {b, layout.lengths ? layout.lengths[b] : layout.steps,
                      b * layout.batch_stride};
      }
    }
    if (layout.batch_sizes) read_batch_sizes();
    for (const Sequence& sequence : ranked_) {
      require_in_bounds(0 <= sequence.length && sequence.length <= layout.steps);
      tokens_ += sequence.length;
    }
    require_in_bounds(!layout.batch_sizes || tokens_ == layout.rows);
    require_in_bounds(!cached || tokens_ <= layout.cached_tokens);
    const auto longer = [](const Sequence& a, const Sequence& b) { return a.length > b.length; };
    if (!std::ranges::is_sorted(ranked_, longer)) std::ranges::stable_sort(ranked_, longer);
    if (cached || layout.batch_sizes) count_steps();
  }

  const Sequence& operator[](int64_t rank) const { return ranked_[rank]; }
  int64_t tokens() const { return tokens_; }
  int64_t longest() const { return ranked_.empty() ? 0 : ranked_[0].length; }

  int64_t row(const Sequence& sequence, int64_t step, bool backwards) const {
    const int64_t time = backwards ? sequence.length - 1 - step : step;
    if (layout_.batch_sizes) return sequence.first_row + step_starts_[time];
    return sequence.first_row + time * (layout_.offsets ? 1 : layout_.time_stride);
  }

  // Whether the state is zeroed before this step.
  bool is_cut(const Sequence& sequence, int64_t step, bool backwards) const {
    if (!layout_.resets || (backwards && step == 0)) return false;
    return layout_.resets[row(sequence, step - backwards, backwards)];
  }

  // A token's place in a direction's cache, which does not depend on the thread count.
  int64_t slot(int64_t rank, int64_t step) const { return step_starts_[step] + rank; }

  // Zeroes the padding rows of `data`, which is [rows, width], for one share of the sequences.
  void zero_padding(Elements data, int64_t width, int part, int parts) const {
    if (!data || !layout_.lengths) return;
    for (int64_t rank = part; rank < layout_.batch; rank += parts) {
      for (int64_t time = ranked_[rank].length; time < layout_.steps; ++time) {
        memset((data + row(ranked_[rank], time, false) * width).as<char>(), 0, data.bytes(width));
      }
    }
  }

 private:
  void read_batch_sizes() {
    int64_t running = layout_.batch;
    for (int64_t time = 0; time <= layout_.steps; ++time) {
      const int64_t size = time < layout_.steps ? layout_.batch_sizes[time] : 0;
      require_in_bounds(0 <= size && size <= running);
      while (running > size) ranked_[--running].length = time;
    }
  }

  void count_steps() {
    step_starts_.resize(longest());
    for (int64_t step = 0, start = 0, running = layout_.batch; step < longest(); ++step) {
      while (ranked_[running - 1].length <= step) --running;
      step_starts_[step] = start;
      start += running;
    }
  }

  const RnnLayout& layout_;
  std::vector<Sequence> ranked_;
  std::vector<int64_t> step_starts_;  // Tokens in all earlier steps.
  int64_t tokens_ = 0;
};

constexpr int64_t kWaveSequences = 144, kChunkTokens = 384;

// Sequences that step together.
struct Wave {
  const Sequences& sequences;
  int64_t size;
  int64_t ranks[kWaveSequences];

  int64_t rank(int64_t i) const { return ranks[i]; }
  const Sequence& operator[](int64_t i) const { return sequences[ranks[i]]; }
};

// Deals the ranks to the groups, and calls body(wave) for those of `group`. Rounds go back and
// forth, so that no group always gets the longest sequence. Neighbouring ranks have neighbouring
// rows, and two cores would fight over the cache lines of narrow ones, so those are dealt in runs.
template <class Body>
void for_each_wave(const Sequences& sequences, const RnnLayout& layout, int group, int groups,
                   Body body) {
  constexpr int64_t kRunUnits = 256, kFewestRounds = 4;
  const int64_t each = layout.batch / groups, batch = layout.batch;
  const bool equal = sequences.tokens() == batch * sequences.longest();
  const int64_t rounds =
      equal ? 1 : std::min(each, std::max(each * layout.hidden_size / kRunUnits, kFewestRounds));
  // The last round deals what is left over.
  const auto run = [&](int64_t round) -> Range {
    const Range places = round < rounds ? partition(each, round, rounds) : Range{each, each + 1};
    const int64_t first =
        places.begin * groups + (round % 2 ? groups - 1 - group : group) * places.size();
    return {std::min(first, batch), std::min(first + places.size(), batch)};
  };
  const int64_t count = each + run(rounds).size(), waves = ceil_div(count, kWaveSequences);
  Wave wave{sequences, 0};
  for (int64_t round = 0, done = 0; round <= rounds; ++round) {
    for (auto [rank, end] = run(round); rank < end; ++rank) {
      wave.ranks[wave.size++] = rank;
      if (wave.size < partition(count, done, waves).size()) continue;
      body(wave);
      ++done;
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

  // The function from a token to its row in `data`, whose rows are `stride` elements apart.
  template <class Rows>
  auto rows_in(Rows data, int64_t stride) const {
    return [=, rows = rows_](int64_t token) { return data + rows[token] * stride; };
  }

  // Becomes each chunk of `wave` in turn and calls body(), from the first step or from the last.
  template <class Body>
  void walk(const Wave& wave, bool backwards, bool from_last_step, Body body) {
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
          rows_[tokens_++] = wave.sequences.row(wave[i], step, backwards);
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
