// The attentional decoder's backward pass. With y = tanh(u), a team synchronises twice a step: once
// du is whole, and once dz is. Attention weights are computed again, since their number depends on
// data.
//
// The steps leave du, dz, h and o for every token. The gradients of x and of the weights are large
// matmuls of those, which all threads share at the end.
#include "cpu/decoder/decoder.h"
#include "cpu/gemm/shared_matmul.h"

namespace fastrnn {
namespace {

struct BackwardParams : DecoderInputs {
  const float* grad_out = args["grad_out"];
  // Shaped like what they are the gradients of. Any may be null.
  float* grad_x = args["grad_x"];
  float* grad_keys = args["grad_keys"];
  float* grad_values = args["grad_values"];
  float* grad_h0 = args["grad_h0"];
  float* grad_c0 = args["grad_c0"];
  Weights grad_cell = Weights::of(args["grad_weights"], 0, 1);
  float* grad_combine = args["grad_combine"];
};

// A sentence's keys and values get their gradients from this many steps at a time.
constexpr int64_t kWindow = 32;

// What the steps leave for the matmuls. All threads share it.
struct Trail {
  RowsOf<float> dz;        // In the order of the cache's rows, so first steps come first.
  int64_t* row_of_token;   // The row of x.
  RowsOf<float> du, h, o;  // In the order of those rows.
  // For each sentence [kWindow, its source tokens]: weights, and the gradients of scores.
  float *attention, *grad_scores;

  Trail(const DecoderInputs& in, Arena& arena) {
    const auto rows = [&](int64_t width) {
      return rows_of(arena.take<float>(in.rows * padded_stride(width)), padded_stride(width));
    };
    dz = rows(kLstmGates * in.hidden_size);
    row_of_token = arena.take<int64_t>(in.rows);
    for (RowsOf<float>* each : {&du, &h, &o}) *each = rows(in.hidden_size);
    for (float** each : {&attention, &grad_scores}) {
      *each = arena.take<float>(kWindow * in.sources.total);
    }
  }
};

class alignas(64) Backward : public DecoderMember {
 public:
  Backward(const TeamMember& place, const BackwardParams& p, const Backward* workers, Arena& arena)
      : DecoderMember(place, p, workers, arena),
        p_(p),
        dh_(take_rows(arena, wave_size_, units_.size())),
        dc_(take_rows(arena, wave_size_, units_.size())),
        do_(take_rows(arena, wave_size_, units_.size())),
        grad_scores_(arena.take<float>(attention_stride_)),
        grad_attention_(member_ ? workers[rank_ - 1].grad_attention_
                                : SplitDots(p, plan_.members, arena)),
        cell_block_(kLstmGates * hidden_, p.input_size + hidden_, rank_, plan_.threads()),
        combine_block_(hidden_, hidden_, rank_, plan_.threads()),
        transposed_(arena.take<float>(
            kOuterTokens * std::max(cell_block_.rows().size(), combine_block_.rows().size()))),
        trail_(rank_ ? workers[0].trail_ : Trail(p, arena)),
        recurrent_(team_ ? workers[member_].recurrent_ : step_weight(kLstmGates, arena)),
        feed_(team_ ? workers[member_].feed_ : step_weight(kLstmGates, arena)),
        combine_(team_ ? workers[member_].combine_ : step_weight(1, arena)) {}

  void run() {
    load_weights({{recurrent_, own_columns(weights_.recurrent, kLstmGates, hidden_)},
                  {feed_, own_columns(weights_.input + p_.x_size, kLstmGates, p_.input_size)},
                  {combine_, own_columns(p_.weight_combine, 1, hidden_)}});
    for_each_task([&] {
      for_each_wave([&](const Wave& wave) {
        for (const auto& carried : {dh_, dc_, do_})
          fill_zeros(carried.data, wave.size * carried.stride);
        chunk_.walk(wave, false, true, [&] {
          for (const Step& step : chunk_.steps()) run_step(wave, step);
        });
        for (int64_t i = 0; i < wave.size; ++i) finish(wave[i], i);
      });
    });
    global_barrier();
    run_final_matmuls();
  }

 private:
  // For this member's columns of a weight that has `gates` times H rows.
  StepWeight step_weight(int gates, Arena& arena) const {
    return {in_.bfloat16_dot, sequences_.longest() > 1, gates * hidden_, units_.size(), arena};
  }

  WeightSlice own_columns(Elements weight, int gates, int64_t stride) const {
    return WeightSlice::columns_of(weight, stride, gates * hidden_, units_);
  }

  void run_step(const Wave& wave, const Step& step) {
    int64_t rows[kWaveSequences], indices[kWaveSequences];
    for (int64_t i = 0; i < step.running; ++i) {
      rows[i] = wave[i].first_row + step.number;
      indices[i] = sequences_.cache_index(wave.position(i), step.number);
    }
    const Matrix<const float> du{trail_.du.data, trail_.du.stride, rows};
    const Matrix<const float> dz{trail_.dz.data, trail_.dz.stride, indices};
    for (int64_t i = 0; i < step.running; ++i) differentiate_output(wave, step, i);
    team_barrier();

    combine_.multiply(step.running, du, dh_, dh_);
    for_each_softmax(wave, step, [&](int64_t first, int rows) {
      for (int r = 0; r < rows; ++r) differentiate_attention(wave, step, first + r, attention(r));
    });
    for (int64_t i = 0; i < step.running; ++i) differentiate_cell(wave, step, i);
    team_barrier();

    if (step.number > 0 || p_.grad_h0) recurrent_.multiply(step.running, dz, dh_);
    if (step.number > 0) feed_.multiply(step.running, dz, do_);
    if (step.number % kWindow) return;
    for (int64_t i = 0; i < step.running; ++i) add_source_gradients(wave[i], step.number);
  }

  // Writes the token's du, h and o, and publishes its scores and the gradients of their softmax.
  void differentiate_output(const Wave& wave, const Step& step, int64_t i) {
    const int64_t row = wave[i].first_row + step.number, begin = units_.begin;
    const int64_t at = row * hidden_ + begin;
    const float *cached = cache_row(wave, i, step.number, begin), *fed = do_(i);
    const float *cached_y = p_.cached_y() + at, *grad_out = p_.grad_out + at;
    float *du = trail_.du(row) + begin, *h = trail_.h(row) + begin, *o = trail_.o(row) + begin;
    for (int64_t own = 0, size = units_.size(); own < size; own += kLanes) {
      const int64_t count = size - own;
      const Vec y = load(cached_y + own, count), factor = p_.drop(splat(1), at + own, count);
      store(du + own, (load(grad_out + own, count) + load(fed + own)) * factor * (1.0f - y * y));
      store(o + own, y * factor);
      store(h + own, cells_.cached_output(cached, own));
    }
    publish(scores_, p_.keys, wave[i], h);
    publish(grad_attention_, p_.values, wave[i], du);
  }

  void differentiate_attention(const Wave& wave, const Step& step, int64_t i,
                               const float* weights) {
    const Range tokens = source(wave[i]);
    softmax_tile_gradient<false>(
        1, [&](int) { return tokens.size(); }, [&](int, int64_t j) { return load(weights + j); },
        [&](int, int64_t j) { return grad_attention_.sums(tokens.begin + j, tokens.size() - j); },
        [&](int, int64_t j, Vec grad) { store(grad_scores_ + j, grad); });
    add_mixture(grad_scores_, p_.keys, wave[i], dh_(i));
    if (i % plan_.members != member_) return;
    const int64_t at = tokens.begin * kWindow + step.number % kWindow * tokens.size();
    std::copy_n(weights, tokens.size(), trail_.attention + at);
    std::copy_n(grad_scores_, tokens.size(), trail_.grad_scores + at);
  }

  void differentiate_cell(const Wave& wave, const Step& step, int64_t i) {
    const int64_t index = sequences_.cache_index(wave.position(i), step.number), hidden = hidden_;
    const Cells<LstmCell> cells = cells_;
    const float* cached = cache_row(wave, i, step.number, units_.begin);
    const float* before = step.number ? cache_row(wave, i, step.number - 1, units_.begin) : nullptr;
    const Elements c0 = own_state(p_.c0, wave[i]);
    float *dh = dh_(i), *dc = dc_(i), *dz = trail_.dz(index) + units_.begin;
    for (int64_t own = 0; own < cells.size; own += kLanes) {
      const int64_t count = cells.size - own;
      const Vec old_c = before ? cells.cached_state(before, own) : load_or_zero(c0, own, count);
      Vec carried = load(dc + own);
      const auto grads = cells.differentiate(cached, own, old_c, load(dh + own), carried);
      store(dc + own, carried);
      for (int gate = 0; gate < kLstmGates; ++gate)
        store(dz + gate * hidden + own, grads[gate], count);
    }
    if (member_ == 0) trail_.row_of_token[index] = wave[i].first_row + step.number;
  }

  // From the window of steps that begins at `first`. The last window comes first, and adds nothing.
  void add_source_gradients(const Sequence& sequence, int64_t first) {
    const Range tokens = source(sequence);
    const int64_t steps = std::min(kWindow, sequence.length - first);
    const auto add = [&](float* grad, const float* factors, RowsOf<float> rows) {
      if (!grad) return;
      mix<float>(tokens.size(), steps, units_.size(),
                 {factors + tokens.begin * kWindow, 1, tokens.size()},
                 {rows(sequence.first_row + first) + units_.begin, rows.stride},
                 own_part(grad, sequence), first + steps < sequence.length);
    };
    add(p_.grad_keys, trail_.grad_scores, trail_.h);
    add(p_.grad_values, trail_.attention, trail_.du);
  }

  void finish(const Sequence& sequence, int64_t i) {
    for (const auto& [from, to] : {std::pair{dh_, p_.grad_h0}, std::pair{dc_, p_.grad_c0}}) {
      if (!to) continue;
      std::copy_n(from(i), units_.size(), own_state(to, sequence));
    }
    for (float* grad : {p_.grad_keys, p_.grad_values}) {
      for (int64_t j = 0; grad && sequence.length == 0 && j < source(sequence).size(); ++j) {
        fill_zeros(own_part(grad, sequence)(j), units_.size());
      }
    }
  }

  void run_final_matmuls() {
    const int64_t tokens = p_.rows, width = p_.x_size, gates = kLstmGates * hidden_;
    const int64_t firsts = sequences_.longest() > 1 ? sequences_.cache_index(0, 1) : tokens;
    const int64_t* row = trail_.row_of_token;
    const auto x = [&](int64_t index) { return p_.x.as<float>() + row[index] * width; };
    const auto old_o = [&](int64_t index) { return trail_.o(row[index] - 1); };
    const auto old_h = [&](int64_t index) -> const float* {
      return index < firsts ? p_.h0.as<float>() + sequences_[index].index * hidden_
                            : trail_.h(row[index] - 1);
    };
    const Weights& grads = p_.grad_cell;
    float *grad_input = grads.input.as<float>(), *grad_state = grads.recurrent.as<float>();
    float* grad_fed = grad_input ? grad_input + width : nullptr;
    sum_outer_products(p_.bfloat16_dot, cell_block_, trail_.dz, tokens, transposed_,
                       OuterSum{rows_of(grad_input, p_.input_size), x, width, 0},
                       OuterSum{rows_of(grad_fed, p_.input_size), old_o, hidden_, firsts},
                       OuterSum{rows_of(grad_state, hidden_), old_h, hidden_, p_.h0 ? 0 : firsts});
    sum_outer_products(p_.bfloat16_dot, combine_block_, trail_.du, tokens, transposed_,
                       OuterSum{rows_of(p_.grad_combine, hidden_), trail_.h, hidden_, 0});
    if (p_.grad_x) {
      const Block block(tokens, width, rank_, plan_.threads());
      const Range indices = block.rows(), own = block.columns(width);
      multiply_by(WeightSlice::columns_of(weights_.input, p_.input_size, gates, own),
                  p_.bfloat16_dot, indices.size(), {trail_.dz(indices.begin), trail_.dz.stride},
                  {p_.grad_x + own.begin, width, row + indices.begin});
    }
    const Range own = partition(gates, rank_, plan_.threads());
    const float one = 1;
    for (float* grad : {grads.input_bias.as<float>(), grads.recurrent_bias.as<float>()}) {
      if (!grad) continue;
      mix<float>(1, tokens, own.size(), {&one, 0, 0},
                 {trail_.dz.data + own.begin, trail_.dz.stride}, {grad + own.begin}, false);
    }
  }

  const BackwardParams& p_;
  const Matrix<float> dh_, dc_, do_;
  float* const grad_scores_;
  const SplitDots grad_attention_;          // The team's.
  const Block cell_block_, combine_block_;  // Of the weights' gradients.
  float* const transposed_;
  const Trail trail_;
  StepWeight recurrent_, feed_, combine_;
};

FASTRNN_KERNEL(attention_decoder_backward) {
  const BackwardParams p{DecoderInputs(args)};
  const Sequences sequences(p, true);
  run_teams<Backward>(p, sequences, true, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
