// Running a recurrent layer on teams of threads, as plan.h divides it.
#pragma once

#include "cpu/rnn/inputs.h"
#include "cpu/rnn/matmuls.h"
#include "cpu/runtime/threads.h"

namespace fastrnn {

// A row length that is not a multiple of 4 KiB, at which rows would share a few cache sets. A whole
// vector may be read or written from any of the row's floats.
inline int64_t padded_stride(int64_t floats) { return round_up(floats, 32) + 16; }

inline Matrix<float> take_rows(Arena& arena, int64_t rows, int64_t width) {
  return {arena.take<float>(rows * padded_stride(width)), padded_stride(width)};
}

// Rows of whole vectors, for what no matmul reads.
inline Matrix<float> take_vectors(Arena& arena, int64_t rows, int64_t width) {
  return {arena.take<float>(rows * round_up(width, kLanes)), round_up(width, kLanes)};
}

FASTRNN_INLINE void prefetch(const void* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64)
    __builtin_prefetch(static_cast<const char*>(data) + at, 0, 2);
}

// Copies `count` entries, or zeros if `from` is null, into whole vectors.
template <class Row>
FASTRNN_INLINE void fill_vectors(float* to, Row from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load_or_zero(from, i, count - i));
}

// Multiplies `count` entries of whole vectors by `factors`.
FASTRNN_INLINE void scale_vectors(float* row, Elements factors, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(row + i, load(row + i) * load(factors + i, count - i));
  }
}

// Writes the sum of some units' biases, either of which may be null, one gate after another.
inline void add_biases(Elements first, Elements second, int gates, int64_t hidden, Range units,
                       float* to) {
  for (int gate = 0; gate < gates; ++gate, to += units.size()) {
    for (int64_t own = 0; own < units.size(); own += kLanes) {
      const int64_t at = gate * hidden + units.begin + own, count = units.size() - own;
      store(to + own, load_or_zero(first, at, count) + load_or_zero(second, at, count), count);
    }
  }
}

// One thread's place in the plan, and the task that it is on.
class TeamMember {
 public:
  static constexpr int kUnitGroup = kLanes;  // Members' ranges start at multiples of this.

  TeamMember(const RnnInputs& in, const Sequences& sequences, const RnnPlan& plan, int rank,
             int unit_group, SpinBarrier* barriers, Arena& arena)
      : in_(in),
        sequences_(sequences),
        plan_(plan),
        rank_(rank),
        team_(rank / plan.members),
        member_(rank % plan.members),
        hidden_(in.hidden_size),
        units_(partition_vectors(hidden_, member_, plan.members, unit_group)),
        outputs_(partition_vectors(in.output_size, member_, plan.members, unit_group)),
        wave_size_(std::min(kWaveSequences, ceil_div(in.batch, plan.groups))),
        capacity_(Chunk::capacity(sequences, wave_size_)),
        chunk_(arena, capacity_),
        barriers_(barriers) {}

 protected:
  void team_barrier() { barriers_[team_].synchronise(plan_.members); }
  void global_barrier() { barriers_[plan_.teams].synchronise(plan_.threads()); }

  template <class Body>
  void for_each_task(Body body) {
    for (int task = team_; task < in_.directions * plan_.groups; task += plan_.teams) {
      direction_ = task % in_.directions;
      group_ = task / in_.directions;
      reversed_ = in_.is_reversed(direction_);
      body();
    }
  }

  template <class Body>
  void for_each_wave(Body body) {
    fastrnn::for_each_wave(sequences_, in_, group_, plan_.groups, body);
  }

  template <class Cell>
  FASTRNN_INLINE Cells<Cell> own_cells() const {
    const int64_t first = direction_ * 3 * hidden_ + units_.begin;
    return {units_.size(), hidden_, in_.peepholes ? in_.peepholes + first : nullptr};
  }

  // This member's part of a sequence's row in a tensor shaped like c0, or like h0. These and the
  // next are null if the tensor is.
  template <class Rows>
  FASTRNN_INLINE Rows own_state(Rows states, const Sequence& sequence) const {
    if (!states) return nullptr;
    return states + ((direction_ * in_.batch + sequence.index) * hidden_ + units_.begin);
  }

  template <class Rows>
  FASTRNN_INLINE Rows own_h(Rows states, const Sequence& sequence) const {
    if (!states) return nullptr;
    return states + ((direction_ * in_.batch + sequence.index) * in_.output_size + outputs_.begin);
  }

  // From `first` on in this direction's part of a token's row in a [rows, D, width] tensor.
  template <class Rows>
  FASTRNN_INLINE Rows token_row(Rows data, int64_t width, int64_t token, int64_t first) const {
    if (!data) return nullptr;
    return data + ((chunk_.rows()[token] * in_.directions + direction_) * width + first);
  }

  // From `first` on in the cache's row for sequence i of the wave.
  FASTRNN_INLINE float* cache_row(const Wave& wave, int64_t i, int64_t step, int64_t first) const {
    if (!in_.cache) return nullptr;
    const int64_t index = sequences_.cache_index(wave.position(i), step);
    return in_.cache + (direction_ * in_.cached_tokens + index) * in_.cache_stride + first;
  }

  // Short rows of a large cache or output defeat the processor's prefetchers. So while it is on one
  // sequence, a cell loop fetches the rows of a later one.
  bool worth_prefetching() const {
    constexpr int64_t kShortRow = 128, kLargeOutput = 1 << 18;
    return units_.size() <= kShortRow && sequences_.tokens() * hidden_ >= kLargeOutput;
  }

  static constexpr int64_t kRowsAhead = 4;

  template <class Cell>
  FASTRNN_INLINE void prefetch_cache(const Wave& wave, int64_t i, int64_t step) const {
    const float* row = cache_row(wave, i, step, units_.begin);
    for (int part = 0; row && part <= Cell::kSavedSlots; ++part) {
      prefetch(row + part * hidden_, units_.size() * sizeof(float));
    }
  }

  FASTRNN_INLINE void prefetch_output(Elements data, int64_t token) const {
    if (!data) return;
    prefetch(token_row(data, in_.output_size, token, outputs_.begin).as<char>(),
             data.bytes(outputs_.size()));
  }

  // Where this member's part of a projected h starts in a row of the cache.
  int64_t cached_h() const { return in_.shape.cached_parts * hidden_ + outputs_.begin; }

  // Dot products read W_hh in place, a little slower than from panels.
  bool worth_packing() const {
    if (sequences_.longest() <= 1) return false;
    return in_.bfloat16_dot || wave_size_ >= kManyRows ||
           packing_pays(sequences_.tokens() / plan_.groups, in_.output_size);
  }

  // A team writes each row together, so all its members would stall on every page fault in turn.
  void fault_in_cache() {
    constexpr int64_t kPageFloats = 1024;
    const int64_t size = in_.directions * in_.cached_tokens * in_.cache_stride;
    const Range own = partition(size, rank_, plan_.threads());
    for (int64_t at = own.begin; at < own.end; at += kPageFloats) in_.cache[at] = 0;
    global_barrier();
  }

  const RnnInputs& in_;
  const Sequences& sequences_;
  const RnnPlan plan_;
  const int rank_, team_, member_;
  const int64_t hidden_;
  const Range units_, outputs_;  // This member's part of the cells, and of h.
  const int64_t wave_size_, capacity_;
  Chunk chunk_;

  int direction_ = 0, group_ = 0;
  bool reversed_ = false;

 private:
  SpinBarrier* barriers_;
};

// Builds a Worker for each thread of the plan and runs them. A worker's constructor gets the
// workers before it, to share their buffers. All memory is taken first, so no thread can fail and
// leave its team at a barrier.
template <class Worker, class Params>
void run_teams(const Params& params, const Sequences& sequences, bool backward, int threads) {
  const RnnPlan plan = choose_plan(params.work(sequences, backward), threads, Worker::kUnitGroup);
  SmallArray<SpinBarrier, 4> barriers(plan.teams + 1);
  for (int team = 0; team <= plan.teams; ++team) barriers.emplace_back();
  SmallArray<Worker, 2> workers(plan.threads());
  const Arena arena([&](Arena& space) {
    workers.clear();
    for (int rank = 0; rank < plan.threads(); ++rank) {
      const TeamMember place(params, sequences, plan, rank, Worker::kUnitGroup, barriers.begin(),
                             space);
      workers.emplace_back(place, params, workers.begin(), space);
    }
  });
  int granted = 0;
  parallel(plan.threads() > 1 ? threads : 1, [&](int rank, int ranks) {
    if (rank == 0) granted = ranks;
    if (ranks < plan.threads() || rank >= plan.threads()) return;
    const FlushDenormals flush;
    workers[rank].run();
  });
  if (granted < plan.threads()) run_teams<Worker>(params, sequences, backward, granted);
}

}  // namespace fastrnn
