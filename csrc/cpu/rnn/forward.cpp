// The LSTM's forward pass. For each chunk, a thread computes z = x W_ih^T + b for its units in one
// product. Each step then adds h W_hh^T and applies the cell while z is still in cache.
#include "cpu/rnn/team.h"

namespace fastrnn {
namespace {

struct ForwardParams : LstmInputs {
  Elements out = typed("out");      // [rows, D * H]
  Elements cells = typed("cells");  // Likewise, or null.
  Elements hn = typed("hn");        // [D, B, H]
  Elements cn = typed("cn");
};

class alignas(64) Forward : TeamMember {
 public:
  Forward(const TeamMember& place, const ForwardParams& p, const Forward* workers, Arena& arena)
      : TeamMember(place),
        p_(p),
        columns_(kGates * round_up(units_.size(), kLanes)),
        z_stride_(padded_stride(columns_)),
        h_stride_(padded_stride(hidden_)),
        c_stride_(round_up(units_.size(), kLanes)),
        z_(arena.take<float>(capacity_ * z_stride_)),
        bias_(arena.take<float>(columns_)),
        zeros_(arena.take<float>(hidden_)),
        c_(arena.take<float>(wave_size_ * c_stride_)),
        h_(member_ ? workers[rank_ - 1].h_ : arena.take<float>(2 * wave_size_ * h_stride_)),
        panels_(worth_packing() ? arena.take<float>(PackedMatrix::floats(hidden_, columns_))
                                : nullptr) {}

  void run() {
    if (p_.cache && plan_.members > 1) fault_in_cache();
    for (const Elements data : {p_.out, p_.cells}) {
      sequences_.zero_padding(data, p_.directions * hidden_, rank_, plan_.threads());
    }
    std::fill_n(zeros_, hidden_, 0.0f);
    for_each_task([&] {
      add_biases(bias_);
      weights_.state.visit([&](const auto* weight) {
        if (panels_)
          packed_.emplace(p_.paired, own_gates(weight, hidden_), hidden_, columns_, panels_);
      });
      for_each_wave([&](const Wave& wave) {
        start(wave);
        chunk_.walk(wave, backwards_, false, [&] { run_chunk(wave); });
      });
    });
  }

 private:
  // Rows are done in blocks that keep their z in cache and reuse each panel several times. Weights
  // too many to stay in cache themselves are read only once a step.
  static constexpr int64_t kBlockRows = 8 * kTileRows, kCachedWeights = 1 << 19;

  float* z_row(int64_t token) const { return z_ + token * z_stride_; }

  // h alternates between two buffers, as the team reads one step's while it writes the next.
  float* h_row(int64_t step, int64_t i) const {
    return h_ + (step % 2 * wave_size_ + i) * h_stride_;
  }

  void start(const Wave& wave) {
    for (int64_t i = 0; i < wave.size; ++i) {
      const Elements h0 = state_row(p_.h0, wave[i]), c0 = state_row(p_.c0, wave[i]);
      const Elements mask = state_row(p_.state_mask, wave[i]);
      for (int64_t unit = units_.begin; unit < units_.end; unit += kLanes) {
        const int64_t count = units_.end - unit;
        const Vec h = load_or_zero(h0, unit, count), c = load_or_zero(c0, unit, count);
        store(h_row(0, i) + unit, mask ? h * load(mask + unit, count) : h);
        store(c_ + i * c_stride_ + unit - units_.begin, c);
        if (wave[i].length == 0) {
          store(state_row(p_.hn, wave[i]) + unit, h, count);
          store(state_row(p_.cn, wave[i]) + unit, c, count);
        }
      }
    }
    meet_team();
  }

  void project_chunk() {
    const int64_t width = p_.input_size;
    weights_.input.visit([&]<class T>(const T* weight) {
      multiply(p_.paired, chunk_.tokens(), columns_, width,
               ByRows{chunk_.rows_in(p_.x.as<T>(), width)}, own_gates(weight, width),
               rows_of(z_, z_stride_), rows_of(bias_, 0));
    });
  }

  void copy_chunk() {
    for (int64_t token = 0; token < chunk_.tokens(); ++token) {
      const Elements from = preprojected_row(p_.x, token);
      float* to = z_row(token);
      for (int64_t unit = units_.begin; unit < units_.end; unit += kLanes) {
        for (int gate = 0; gate < kGates; ++gate, to += kLanes) {
          store(to, load(from + gate * hidden_ + unit, units_.end - unit));
        }
      }
    }
  }

  void run_chunk(const Wave& wave) {
    p_.input_size ? project_chunk() : copy_chunk();
    for (const Step& step : chunk_.steps()) {
      const int64_t blocks =
          packed_ && columns_ * hidden_ <= kCachedWeights ? ceil_div(step.running, kBlockRows) : 1;
      for (int64_t block = 0; block < blocks; ++block) {
        const Range rows = partition(step.running, block, blocks);
        if (step.number > 0 || p_.h0) add_state_product(wave, step, rows);
        // Two passes: as one, the chain of dependent instructions is too long to overlap the next.
        for (int64_t i = rows.begin; i < rows.end; ++i) advance_cells(wave, step, i);
        for (int64_t i = rows.begin; i < rows.end; ++i) emit_outputs(wave, step, i);
      }
      meet_team();
    }
  }

  void add_state_product(const Wave& wave, const Step& step, Range rows) {
    const float* from[kWaveSequences];
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const bool cut = sequences_.is_cut(wave[i], step.number, backwards_);
      from[i - rows.begin] = cut ? zeros_ : h_row(step.number, i);
    }
    const ByRows h{[&](int64_t i) { return from[i]; }};
    const auto z = rows_of(z_row(step.first_token + rows.begin), z_stride_);
    if (packed_) return packed_->multiply(rows.size(), h, z, z);
    weights_.state.visit([&](const auto* weight) {
      multiply(p_.paired, rows.size(), columns_, hidden_, h, own_gates(weight, hidden_), z, z);
    });
  }

  // Advances sequence i's c, and leaves its output gate where the next h will be.
  void advance_cells(const Wave& wave, const Step& step, int64_t i) {
    const int64_t hidden = hidden_, end = units_.end;
    const bool cut = sequences_.is_cut(wave[i], step.number, backwards_);
    const float* z = z_row(step.first_token + i);
    float *state = c_ + i * c_stride_, *next_h = h_row(step.number + 1, i);
    float* cache = cache_row(wave, i, step.number);
    for (int64_t unit = units_.begin; unit < end; unit += kLanes, z += kPanel, state += kLanes) {
      const int64_t count = end - unit;
      Gates<Vec> gates = load_gates(z, kLanes, kLanes);
      Vec c = cut ? Vec{} : load(state);
      advance_cell<VectorMath>(gates, c, load_peepholes(peepholes_, hidden, unit, count));
      store(state, c);
      store(next_h + unit, gates.o);
      if (cache) store_cached(cache + unit, hidden, gates, c, count);
    }
  }

  void emit_outputs(const Wave& wave, const Step& step, int64_t i) {
    const Sequence& sequence = wave[i];
    const int64_t token = step.first_token + i, begin = units_.begin, end = units_.end;
    const float* c = c_ + i * c_stride_;
    float* next_h = h_row(step.number + 1, i);
    const Elements mask = state_row(p_.state_mask, sequence), out = output_row(p_.out, token);
    for (int64_t unit = begin; unit < end; unit += kLanes) {
      const Vec h = hidden_state<VectorMath>(load(next_h + unit), load(c + unit - begin));
      store(next_h + unit, mask ? h * load(mask + unit, end - unit) : h);
      store(out + unit, h, end - unit);
    }
    if (p_.cells) convert(c, end - begin, output_row(p_.cells, token) + begin);
    if (step.number == sequence.length - 1) {
      convert(out + begin, end - begin, state_row(p_.hn, sequence) + begin);
      convert(c, end - begin, state_row(p_.cn, sequence) + begin);
    }
  }

  const ForwardParams& p_;
  const int64_t columns_, z_stride_, h_stride_, c_stride_;
  float *const z_, *const bias_, *const zeros_, *const c_;
  float* const h_;  // The team's.
  float* const panels_;
  std::optional<PackedMatrix> packed_;
};

FASTRNN_KERNEL(rnn_forward) {
  const ForwardParams p{{{args}}};
  const Sequences sequences(p, p.cache);
  const int64_t width = p.directions * p.hidden_size;
  prefer_huge_pages(p.out.as<char>(), p.out.bytes(p.rows * width));
  prefer_huge_pages(p.cache, p.cached_tokens * kCachedParts * width * sizeof(float));
  // When the caller could only bound the token count, the cache has slots to spare.
  const int64_t slot = kCachedParts * p.hidden_size;
  for (int direction = 0; p.cache && direction < p.directions; ++direction) {
    float* cache = p.cache + direction * p.cached_tokens * slot;
    std::fill(cache + sequences.tokens() * slot, cache + p.cached_tokens * slot, 0.0f);
  }
  run_teams<Forward>(p, sequences, false, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
