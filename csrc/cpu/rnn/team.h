// What the CPU kernels that run LSTM cells share: their inputs, and running on teams.
#pragma once

#include <optional>

#include "common/cells/lstm.h"
#include "cpu/gemm/matmul.h"
#include "cpu/rnn/plan.h"
#include "cpu/rnn/sequences.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/math.h"

namespace fastrnn {

struct VectorMath {
  static FASTRNN_INLINE Vec sigmoid(Vec x) { return fastrnn::sigmoid(x); }
  static FASTRNN_INLINE Vec tanh(Vec x) { return fastrnn::tanh(x); }
};

// One direction's weights, or their gradients. Any may be null.
struct Weights {
  Elements input, state, input_bias, state_bias;

  static Weights of(const Value& list, int direction, int directions,
                    DType dtype = DType::kFloat32) {
    const size_t count = list.items.size() / directions;
    const auto item = [&](size_t i) {
      return i < count ? Elements(list.items[direction * count + i], dtype) : nullptr;
    };
    return {item(0), item(1), item(2), item(3)};
  }
};

// The cache, and the gradients that a kernel writes, are float32.
struct LstmInputs : RnnLayout {
  DType dtype = args["dtype"];
  bool paired = multiplies_pairs(args["dtype"]);
  int threads = args["threads"];
  Elements x = typed("x");                    // [rows, I]
  Elements h0 = typed("h0");                  // [D, B, H], or null.
  Elements c0 = typed("c0");                  // Likewise.
  Elements state_mask = typed("state_mask");  // Likewise.
  Elements peepholes = typed("peepholes");    // [D, 3, H], or null.
  const Value& weights = args["weights"];
  float* cache = args["cache"];  // [D, cached_tokens, 5, H], or null.

  FASTRNN_INLINE Elements typed(std::string_view name) const { return {args[name], dtype}; }

  LstmWork work(const Sequences& sequences, bool backward) const {
    return {batch,   sequences.tokens(), sequences.longest(), input_size, hidden_size, directions,
            backward};
  }
};

template <class Row>
FASTRNN_INLINE Vec load_or_zero(Row row, int64_t unit, int64_t count) {
  return row ? load(row + unit, count) : Vec{};
}

FASTRNN_INLINE Peepholes<Vec> load_peepholes(Elements rows, int64_t hidden, int64_t unit,
                                             int64_t count) {
  if (!rows) return {false, Vec{}, Vec{}, Vec{}};
  rows = rows + unit;
  return {true, load(rows, count), load(rows + hidden, count), load(rows + 2 * hidden, count)};
}

// The four gates of `count` units, `stride` floats apart.
FASTRNN_INLINE Gates<Vec> load_gates(const float* from, int64_t stride, int64_t count) {
  return {load(from, count), load(from + stride, count), load(from + 2 * stride, count),
          load(from + 3 * stride, count)};
}

FASTRNN_INLINE void store_gates(float* to, int64_t stride, const Gates<Vec>& gates, int64_t count) {
  const Vec parts[kGates] = {gates.i, gates.f, gates.g, gates.o};
  for (int gate = 0; gate < kGates; ++gate) store(to + gate * stride, parts[gate], count);
}

FASTRNN_INLINE void store_cached(float* to, int64_t hidden, const Gates<Vec>& gates, Vec c,
                                 int64_t count) {
  store_gates(to, hidden, gates, count);
  store(to + kGates * hidden, c, count);
}

static_assert(kPanelVectors == kGates);

// A row of z holds one panel for each vector of units: its i, f, g and o, side by side. This gives
// the row of a [4H, stride] weight for each column of z; null past the last unit.
template <class T>
struct GateRows {
  const T* weight;
  int64_t stride, hidden;
  Range units;

  const T* operator()(uint64_t column) const {
    const int64_t unit = units.begin + column / kPanel * kLanes + column % kLanes;
    return unit < units.end ? weight + (column / kLanes % kGates * hidden + unit) * stride
                            : nullptr;
  }
};

// A row length that is not a multiple of 4 KiB, at which rows would share a few cache sets.
inline int64_t padded_stride(int64_t floats) { return round_up(floats, 32) + 16; }

// One thread's place in the plan, and the task that it is on.
class TeamMember {
 public:
  TeamMember(const LstmInputs& in, const Sequences& sequences, const LstmPlan& plan, int rank,
             SpinBarrier* barriers, Arena& arena)
      : in_(in),
        sequences_(sequences),
        plan_(plan),
        rank_(rank),
        team_(rank / plan.members),
        member_(rank % plan.members),
        hidden_(in.hidden_size),
        units_(own_share(hidden_)),
        wave_size_(std::min(kWaveSequences, ceil_div(in.batch, plan.groups))),
        capacity_(Chunk::capacity(sequences, wave_size_)),
        chunk_(arena, capacity_),
        barriers_(barriers) {}

 protected:
  // This member's part of `count` columns, in whole vectors.
  Range own_share(int64_t count) const { return partition_vectors(count, member_, plan_.members); }

  void meet_team() { barriers_[team_].wait(plan_.members); }
  void meet_all() { barriers_[plan_.teams].wait(plan_.threads()); }

  template <class Body>
  void for_each_task(Body body) {
    for (int task = team_; task < in_.directions * plan_.groups; task += plan_.teams) {
      direction_ = task % in_.directions;
      group_ = task / in_.directions;
      backwards_ = in_.is_reversed(direction_);
      weights_ = Weights::of(in_.weights, direction_, in_.directions, in_.dtype);
      peepholes_ = in_.peepholes ? in_.peepholes + direction_ * 3 * hidden_ : nullptr;
      body();
    }
  }

  template <class Body>
  void for_each_wave(Body body) {
    fastrnn::for_each_wave(sequences_, in_, group_, plan_.groups, body);
  }

  // A sequence's row in a [D, B, H] tensor, or null if the tensor is.
  template <class Rows>
  Rows state_row(Rows states, const Sequence& sequence) const {
    return states ? states + (direction_ * in_.batch + sequence.index) * hidden_ : nullptr;
  }

  // This direction's half of a token's row in a [rows, D * H] tensor, or null if the tensor is.
  Elements output_row(Elements data, int64_t token) const {
    if (!data) return nullptr;
    return chunk_.rows_in(data + direction_ * hidden_, in_.directions * hidden_)(token);
  }

  // This direction's part of a token's row in a preprojected x or its gradient.
  template <class Rows>
  Rows preprojected_row(Rows data, int64_t token) const {
    const int64_t width = kGates * hidden_;
    return chunk_.rows_in(data + direction_ * width, in_.directions * width)(token);
  }

  float* cache_row(const Wave& wave, int64_t i, int64_t step) const {
    if (!in_.cache) return nullptr;
    const int64_t slot = direction_ * in_.cached_tokens + sequences_.slot(wave.rank(i), step);
    return in_.cache + slot * kCachedParts * hidden_;
  }

  // Dot products read W_hh where it lies, a little slower than from panels.
  bool worth_packing() const {
    const int64_t steps = sequences_.longest(), tokens = sequences_.tokens() / plan_.groups;
    return steps > 1 && (in_.paired || wave_size_ >= kManyRows || packing_pays(tokens, hidden_));
  }

  template <class T>
  ByColumns<GateRows<T>> own_gates(const T* weight, int64_t stride) const {
    return {{weight, stride, hidden_, units_}};
  }

  // A team writes each row together, so all its members would wait on every page fault in turn.
  void fault_in_cache() {
    constexpr int64_t kPageFloats = 1024;
    const int64_t size = in_.directions * in_.cached_tokens * kCachedParts * hidden_;
    const Range own = partition(size, rank_, plan_.threads());
    for (int64_t at = own.begin; at < own.end; at += kPageFloats) in_.cache[at] = 0;
    meet_all();
  }

  // Writes the sum of the two biases as a row of z.
  void add_biases(float* to) const {
    for (int64_t unit = units_.begin; unit < units_.end; unit += kLanes) {
      for (int gate = 0; gate < kGates; ++gate, to += kLanes) {
        const int64_t at = gate * hidden_ + unit, count = units_.end - unit;
        store(to, load_or_zero(weights_.input_bias, at, count) +
                      load_or_zero(weights_.state_bias, at, count));
      }
    }
  }

  const LstmInputs& in_;
  const Sequences& sequences_;
  const LstmPlan plan_;
  const int rank_, team_, member_;
  const int64_t hidden_;
  const Range units_;
  const int64_t wave_size_, capacity_;
  Chunk chunk_;

  int direction_ = 0, group_ = 0;
  bool backwards_ = false;
  Weights weights_{};
  Elements peepholes_;

 private:
  SpinBarrier* barriers_;
};

// Builds a Worker for each thread of the plan and runs them. A worker's constructor gets the
// workers before it, to share their buffers. All memory is taken first, so no thread can fail and
// leave its team waiting.
template <class Worker, class Params>
void run_teams(const Params& params, const Sequences& sequences, bool backward, int threads) {
  const LstmPlan plan = plan_lstm(params.work(sequences, backward), threads);
  std::vector<SpinBarrier> barriers(plan.teams + 1);
  std::vector<Worker> workers;
  workers.reserve(plan.threads());
  const Arena arena([&](Arena& space) {
    workers.clear();
    for (int rank = 0; rank < plan.threads(); ++rank) {
      const TeamMember place(params, sequences, plan, rank, barriers.data(), space);
      workers.emplace_back(place, params, workers.data(), space);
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
