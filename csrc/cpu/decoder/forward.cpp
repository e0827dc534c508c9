// The attentional decoder's forward pass. For each chunk, a thread computes z = x W_x^T + b for its
// units in one matmul. A team then synchronises twice a step: once h is whole, and once o is.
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
        columns_(kLstmGates * units_.size()),
        z_(take_rows(arena, capacity_, columns_)),
        bias_(arena.take<float>(columns_)),
        c_(take_rows(arena, wave_size_, units_.size())),
        u_(take_rows(arena, wave_size_, units_.size())),
        h_(member_ ? workers[rank_ - 1].h_ : take_rows(arena, 2 * wave_size_, hidden_)),
        o_(member_ ? workers[rank_ - 1].o_ : take_rows(arena, wave_size_, hidden_)),
        recurrent_(team_ ? workers[member_].recurrent_ : step_weight(columns_, arena)),
        feed_(team_ ? workers[member_].feed_ : step_weight(columns_, arena)),
        combine_(team_ ? workers[member_].combine_ : step_weight(units_.size(), arena)) {}

  void run() {
    if (p_.cache && plan_.members > 1) fault_in_cache();
    load_weights({{recurrent_, own_rows(weights_.recurrent, hidden_, hidden_, kLstmGates)},
                  {feed_, own_rows(weights_.input + p_.x_size, p_.input_size, hidden_, kLstmGates)},
                  {combine_, own_rows(p_.weight_combine, hidden_, hidden_, 1)}});
    add_biases(weights_.input_bias, weights_.recurrent_bias, kLstmGates, hidden_, units_, bias_);
    for_each_task([&] {
      for_each_wave([&](const Wave& wave) {
        start(wave);
        chunk_.walk(wave, false, false, [&] { run_chunk(wave); });
      });
    });
  }

 private:
  StepWeight step_weight(int64_t columns, Arena& arena) const {
    return {in_.bfloat16_dot, worth_packing(), hidden_, columns, arena};
  }

  WeightSlice own_rows(Elements weight, int64_t stride, int64_t k_size, int gates) const {
    return WeightSlice::rows(weight, stride, k_size, gates, hidden_, units_);
  }

  // h alternates between two buffers, as the team reads one step's while it writes the next.
  Matrix<float> h_before(int64_t step) const { return h_.from((step & 1) * wave_size_); }

  void start(const Wave& wave) {
    for (int64_t i = 0; i < wave.size; ++i) {
      fill_vectors(h_before(0)(i) + units_.begin, own_h(p_.h0, wave[i]), units_.size());
      fill_vectors(c_(i), own_state(p_.c0, wave[i]), units_.size());
    }
    team_barrier();
  }

  void run_chunk(const Wave& wave) {
    multiply_by(own_rows(weights_.input, p_.input_size, p_.x_size, kLstmGates), p_.bfloat16_dot,
                chunk_.tokens(), p_.x, chunk_.rows(), z_, {bias_});
    for (const Step& step : chunk_.steps()) {
      const Matrix<float> z = z_.from(step.first_token);
      if (step.number > 0 || p_.h0) recurrent_.multiply(step.running, h_before(step.number), z, z);
      if (step.number > 0) feed_.multiply(step.running, o_, z, z);
      for (int64_t i = 0; i < step.running; ++i) advance_cells(wave, step, i);
      for (int64_t i = 0; i < step.running; ++i) score_keys(wave, step, i);
      team_barrier();

      combine_.multiply(step.running, h_before(step.number + 1), u_);
      for_each_softmax(wave, step, [&](int64_t first, int rows) {
        for (int r = 0; r < rows; ++r) {
          add_mixture(attention(r), p_.values, wave[first + r], u_(first + r));
        }
      });
      for (int64_t i = 0; i < step.running; ++i) emit_output(wave[i].first_row + step.number, i);
      team_barrier();
    }
  }

  // Advances sequence i's c, and leaves its output gate where the next h will be.
  void advance_cells(const Wave& wave, const Step& step, int64_t i) {
    const Cells<LstmCell> cells = cells_;
    const float* z = z_(step.first_token + i);
    const auto slots = [&](int64_t own) {
      return cells.slots_of([&](int gate) { return load(z + gate * cells.size + own); });
    };
    cells.advance(slots, c_(i), h_before(step.number + 1)(i) + units_.begin,
                  cache_row(wave, i, step.number, units_.begin));
  }

  void score_keys(const Wave& wave, const Step& step, int64_t i) {
    float* h = h_before(step.number + 1)(i) + units_.begin;
    for (int64_t own = 0; own < cells_.size; own += kLanes) {
      store(h + own, cells_.output(c_(i), h, own));
    }
    publish(scores_, p_.keys, wave[i], h);
  }

  void emit_output(int64_t row, int64_t i) {
    const int64_t at = row * hidden_ + units_.begin;
    const float* u = u_(i);
    float *fed = o_(i) + units_.begin, *cached = p_.cached_y();
    for (int64_t own = 0, size = units_.size(); own < size; own += kLanes) {
      const int64_t count = size - own;
      const Vec y = tanh(load(u + own, count)), o = p_.drop(y, at + own, count);
      store(fed + own, o);
      store(p_.out + at + own, o, count);
      if (cached) store(cached + at + own, y, count);
    }
  }

  const ForwardParams& p_;
  const int64_t columns_;
  const Matrix<float> z_;
  float* const bias_;
  const Matrix<float> c_;
  const Matrix<float> u_;      // What y is the tanh of.
  const Matrix<float> h_, o_;  // The team's.
  StepWeight recurrent_, feed_, combine_;
};

FASTRNN_KERNEL(attention_decoder_forward) {
  const ForwardParams p{DecoderInputs(args)};
  const Sequences sequences(p, p.cache);
  const int64_t bytes = p.rows * p.hidden_size * sizeof(float);
  prefer_huge_pages(p.out, bytes);
  if (p.cache) prefer_huge_pages(p.cache, (p.shape.cached_parts + 1) * bytes);
  run_teams<Forward>(p, sequences, false, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
