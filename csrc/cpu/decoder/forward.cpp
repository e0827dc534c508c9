// The attentional decoder's forward pass. For each chunk, a thread computes z = x W_x^T + b for its
// units in one product. A team then meets twice a step: once h is whole, and once o is.
#include "cpu/decoder/decoder.h"

namespace fastrnn {
namespace {

struct ForwardParams : DecoderInputs {
  float* out = args["out"];  // [rows, H]
};

class alignas(64) Forward : public DecoderMember {
 public:
  Forward(const TeamMember& place, const ForwardParams& p, const Forward* workers, Arena& arena)
      : DecoderMember(place, p, workers, arena),
        p_(p),
        columns_(kGates * round_up(units_.size(), kLanes)),
        z_stride_(padded_stride(columns_)),
        z_(arena.take<float>(capacity_ * z_stride_)),
        bias_(arena.take<float>(columns_)),
        c_(arena.take<float>(wave_size_ * own_stride_)),
        u_(arena.take<float>(wave_size_ * own_stride_)),
        h_(member_ ? workers[rank_ - 1].h_ : arena.take<float>(2 * wave_size_ * h_stride_)),
        o_(member_ ? workers[rank_ - 1].o_ : arena.take<float>(wave_size_ * h_stride_)),
        state_(team_ ? workers[member_].state_ : gates_of(state_weight_, hidden_, arena)),
        feed_(team_ ? workers[member_].feed_
                    : gates_of(input_weight_ + p.x_size, p.input_size, arena)),
        combine_(team_ ? workers[member_].combine_ : own_combine(arena)) {}

  void run() {
    if (p_.cache && plan_.members > 1) fault_in_cache();
    pack(state_, feed_, combine_);
    for_each_task([&] {
      add_biases(bias_);
      for_each_wave([&](const Wave& wave) {
        start(wave);
        chunk_.walk(wave, false, false, [&] { run_chunk(wave); });
      });
    });
  }

 private:
  using GateWeight = StepWeight<ByColumns<GateRows<float>>>;
  using CombineWeight = StepWeight<ByColumns<RowsOf<const float>>>;

  GateWeight gates_of(const float* weight, int64_t stride, Arena& arena) const {
    return {in_.paired, own_gates(weight, stride), hidden_, columns_, worth_packing(), arena};
  }

  CombineWeight own_combine(Arena& arena) const {
    const ByColumns own{rows_of(p_.weight_combine + units_.begin * hidden_, hidden_)};
    return {in_.paired, own, hidden_, units_.size(), worth_packing(), arena};
  }

  float* z_row(int64_t token) const { return z_ + token * z_stride_; }

  // h alternates between two buffers, as the team reads one step's while it writes the next.
  RowsOf<float> h_before(int64_t step) const {
    return {h_ + step % 2 * wave_size_ * h_stride_, h_stride_};
  }

  void start(const Wave& wave) {
    for (int64_t i = 0; i < wave.size; ++i) {
      const Elements h0 = state_row(p_.h0, wave[i]), c0 = state_row(p_.c0, wave[i]);
      for (int64_t own = 0; own < units_.size(); own += kLanes) {
        const int64_t unit = units_.begin + own, count = units_.end - unit;
        store(h_before(0)(i) + unit, load_or_zero(h0, unit, count));
        store(c_ + i * own_stride_ + own, load_or_zero(c0, unit, count));
      }
    }
    meet_team();
  }

  void run_chunk(const Wave& wave) {
    multiply(p_.paired, chunk_.tokens(), columns_, p_.x_size,
             ByRows{chunk_.rows_in(p_.x.as<float>(), p_.x_size)},
             own_gates(input_weight_, p_.input_size), rows_of(z_, z_stride_), rows_of(bias_, 0));
    for (const Step& step : chunk_.steps()) {
      const auto z = rows_of(z_row(step.first_token), z_stride_), u = rows_of(u_, own_stride_);
      if (step.number > 0 || p_.h0) state_.multiply(step.running, h_before(step.number), z, z);
      if (step.number > 0) feed_.multiply(step.running, rows_of(o_, h_stride_), z, z);
      // Two passes: as one, the chain of dependent instructions is too long to overlap the next.
      for (int64_t i = 0; i < step.running; ++i) advance_cells(wave, step, i);
      for (int64_t i = 0; i < step.running; ++i) score_keys(wave, step, i);
      meet_team();

      combine_.multiply(step.running, h_before(step.number + 1), u, no_addend);
      for_each_softmax(wave, step, [&](int64_t first, int rows) {
        for (int r = 0; r < rows; ++r) {
          add_mixture(attention(r), p_.values, wave[first + r], u(first + r));
        }
      });
      for (int64_t i = 0; i < step.running; ++i) emit_output(wave[i].first_row + step.number, i);
      meet_team();
    }
  }

  // Advances sequence i's c, and leaves its output gate where the next h will be.
  void advance_cells(const Wave& wave, const Step& step, int64_t i) {
    const int64_t hidden = hidden_, end = units_.end;
    const float* z = z_row(step.first_token + i);
    float *state = c_ + i * own_stride_, *h = h_before(step.number + 1)(i);
    float* cache = cache_row(wave, i, step.number);
    for (int64_t unit = units_.begin; unit < end; unit += kLanes, z += kPanel, state += kLanes) {
      Gates<Vec> gates = load_gates(z, kLanes, kLanes);
      Vec c = load(state);
      advance_cell<VectorMath>(gates, c, Peepholes<Vec>{});
      store(state, c);
      store(h + unit, gates.o);
      if (cache) store_cached(cache + unit, hidden, gates, c, end - unit);
    }
  }

  void score_keys(const Wave& wave, const Step& step, int64_t i) {
    const float* c = c_ + i * own_stride_;
    float* h = h_before(step.number + 1)(i) + units_.begin;
    for (int64_t own = 0, size = units_.size(); own < size; own += kLanes) {
      store(h + own, hidden_state<VectorMath>(load(h + own), load(c + own)));
    }
    publish(scores_, p_.keys, wave[i], h);
  }

  void emit_output(int64_t row, int64_t i) {
    const int64_t at = row * hidden_ + units_.begin;
    const float* u = u_ + i * own_stride_;
    float *fed = o_ + i * h_stride_ + units_.begin, *cached = p_.cached_y();
    for (int64_t own = 0, size = units_.size(); own < size; own += kLanes) {
      const int64_t count = size - own;
      const Vec y = tanh(load(u + own, count)), o = p_.drop(y, at + own, count);
      store(fed + own, o);
      store(p_.out + at + own, o, count);
      if (cached) store(cached + at + own, y, count);
    }
  }

  const ForwardParams& p_;
  const int64_t columns_, z_stride_;
  float *const z_, *const bias_, *const c_;
  float* const u_;             // What y is the tanh of.
  float *const h_, *const o_;  // The team's.
  GateWeight state_, feed_;
  CombineWeight combine_;
};

FASTRNN_KERNEL(attention_decoder_forward) {
  const ForwardParams p{DecoderInputs(args)};
  const Sequences sequences(p, p.cache);
  const int64_t bytes = p.rows * p.hidden_size * sizeof(float);
  prefer_huge_pages(p.out, bytes);
  if (p.cache) prefer_huge_pages(p.cache, (kCachedParts + 1) * bytes);
  run_teams<Forward>(p, sequences, false, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
