// The attentional decoder's backward pass. With y = tanh(u), a team meets twice a step: once du is
// whole, and once dz is. Attention weights are computed again, since their number depends on data.
//
// The steps leave du, dz, h and o for every token. The gradients of x and of the weights are large
// products of those, which all threads share at the end.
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

// What the steps leave for the products. All threads share it.
struct Trail {
  RowsOf<float> dz;        // In the order of the cache's slots, so first steps come first.
  int64_t* row_of_slot;    // The row of x.
  RowsOf<float> du, h, o;  // In the order of those rows.
  // For each sentence [kWindow, its source tokens]: weights, and the gradients of scores.
  float *attention, *grad_scores;

  Trail(const DecoderInputs& in, Arena& arena) {
    const auto rows = [&](int64_t width) {
      return rows_of(arena.take<float>(in.rows * padded_stride(width)), padded_stride(width));
    };
    dz = rows(kGates * in.hidden_size);
    row_of_slot = arena.take<int64_t>(in.rows);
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
        dh_(arena.take<float>(wave_size_ * own_stride_)),
        dc_(arena.take<float>(wave_size_ * own_stride_)),
        do_(arena.take<float>(wave_size_ * own_stride_)),
        grad_scores_(arena.take<float>(attention_stride_)),
        grad_attention_(member_ ? workers[rank_ - 1].grad_attention_
                                : SplitDots(p, plan_.members, arena)),
        cell_block_(kGates * hidden_, p.input_size + hidden_, rank_, plan_.threads()),
        combine_block_(hidden_, hidden_, rank_, plan_.threads()),
        transposed_(arena.take<float>(
            kOuterTokens * std::max(cell_block_.rows().size(), combine_block_.rows().size()))),
        trail_(rank_ ? workers[0].trail_ : Trail(p, arena)),
        state_(team_ ? workers[member_].state_
                     : own_columns(state_weight_, kGates, hidden_, arena)),
        feed_(team_ ? workers[member_].feed_
                    : own_columns(input_weight_ + p.x_size, kGates, p.input_size, arena)),
        combine_(team_ ? workers[member_].combine_
                       : own_columns(p.weight_combine, 1, hidden_, arena)) {}

  void run() {
    pack(state_, feed_, combine_);
    for_each_task([&] {
      for_each_wave([&](const Wave& wave) {
        for (float* carried : {dh_, dc_, do_}) fill_zeros(carried, wave.size * own_stride_);
        chunk_.walk(wave, false, true, [&] {
          for (const Step& step : chunk_.steps()) run_step(wave, step);
        });
        for (int64_t i = 0; i < wave.size; ++i) finish(wave[i], i);
      });
    });
    meet_all();
    take_products();
  }

 private:
  using Columns = StepWeight<ByRows<RowsOf<const float>>>;

  // This member's columns of a weight that has `blocks` times H rows.
  Columns own_columns(const float* weight, int blocks, int64_t stride, Arena& arena) const {
    return {in_.paired,
            {rows_of(weight + units_.begin, stride)},
            blocks * hidden_,
            units_.size(),
            sequences_.longest() > 1,
            arena};
  }

  void run_step(const Wave& wave, const Step& step) {
    const auto dh = rows_of(dh_, own_stride_);
    const auto du = [&](int64_t i) { return trail_.du(wave[i].first_row + step.number); };
    const auto dz = [&](int64_t i) {
      return trail_.dz(sequences_.slot(wave.rank(i), step.number));
    };
    for (int64_t i = 0; i < step.running; ++i) differentiate_output(wave, step, i);
    meet_team();

    combine_.multiply(step.running, du, dh, dh);
    for_each_softmax(wave, step, [&](int64_t first, int rows) {
      for (int r = 0; r < rows; ++r) differentiate_attention(wave, step, first + r, attention(r));
    });
    for (int64_t i = 0; i < step.running; ++i) differentiate_cell(wave, step, i);
    meet_team();

    if (step.number > 0 || p_.grad_h0) state_.multiply(step.running, dz, dh, no_addend);
    if (step.number > 0) feed_.multiply(step.running, dz, rows_of(do_, own_stride_), no_addend);
    if (step.number % kWindow) return;
    for (int64_t i = 0; i < step.running; ++i) add_source_gradients(wave[i], step.number);
  }

  // Writes the token's du, h and o, and publishes its scores and the gradients of their softmax.
  void differentiate_output(const Wave& wave, const Step& step, int64_t i) {
    const int64_t row = wave[i].first_row + step.number, begin = units_.begin;
    const int64_t at = row * hidden_ + begin, hidden = hidden_;
    const float *cached = cache_row(wave, i, step.number) + begin, *fed = do_ + i * own_stride_;
    const float *cached_y = p_.cached_y() + at, *grad_out = p_.grad_out + at;
    float *du = trail_.du(row) + begin, *h = trail_.h(row) + begin, *o = trail_.o(row) + begin;
    for (int64_t own = 0, size = units_.size(); own < size; own += kLanes) {
      const int64_t count = size - own;
      const Vec y = load(cached_y + own, count), factor = p_.drop(splat(1), at + own, count);
      store(du + own, (load(grad_out + own, count) + load(fed + own)) * factor * (1.0f - y * y));
      store(o + own, y * factor);
      store(h + own, hidden_state<VectorMath>(load(cached + 3 * hidden + own, count),
                                              load(cached + kGates * hidden + own, count)));
    }
    publish(scores_, p_.keys, wave[i], h);
    publish(grad_attention_, p_.values, wave[i], du);
  }

  void differentiate_attention(const Wave& wave, const Step& step, int64_t i,
                               const float* weights) {
    const Range tokens = source(wave[i]);
    softmax_group_gradient<false>(
        1, [&](int) { return tokens.size(); }, [&](int, int64_t j) { return load(weights + j); },
        [&](int, int64_t j) { return grad_attention_.sums(tokens.begin + j, tokens.size() - j); },
        [&](int, int64_t j, Vec grad) { store(grad_scores_ + j, grad); });
    add_mixture(grad_scores_, p_.keys, wave[i], dh_ + i * own_stride_);
    if (i % plan_.members != member_) return;
    const int64_t at = tokens.begin * kWindow + step.number % kWindow * tokens.size();
    std::copy_n(weights, tokens.size(), trail_.attention + at);
    std::copy_n(grad_scores_, tokens.size(), trail_.grad_scores + at);
  }

  void differentiate_cell(const Wave& wave, const Step& step, int64_t i) {
    const int64_t slot = sequences_.slot(wave.rank(i), step.number), hidden = hidden_;
    const float* cached = cache_row(wave, i, step.number);
    const float* old_c = step.number ? cache_row(wave, i, step.number - 1) + kGates * hidden
                                     : state_row(p_.c0.as<float>(), wave[i]);
    float *dh = dh_ + i * own_stride_, *dc = dc_ + i * own_stride_, *dz = trail_.dz(slot);
    for (int64_t own = 0, size = units_.size(); own < size; own += kLanes) {
      const int64_t unit = units_.begin + own, count = size - own;
      Vec carried = load(dc + own);
      const Gates<Vec> grads = cell_backward<VectorMath>(
          load_gates(cached + unit, hidden, count), load_or_zero(old_c, unit, count),
          load(cached + kGates * hidden + unit, count), load(dh + own), carried, Peepholes<Vec>{});
      store(dc + own, carried);
      store_gates(dz + unit, hidden, grads, count);
    }
    if (member_ == 0) trail_.row_of_slot[slot] = wave[i].first_row + step.number;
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
      std::copy_n(from + i * own_stride_, units_.size(), state_row(to, sequence) + units_.begin);
    }
    for (float* grad : {p_.grad_keys, p_.grad_values}) {
      for (int64_t j = 0; grad && sequence.length == 0 && j < source(sequence).size(); ++j) {
        fill_zeros(own_part(grad, sequence)(j), units_.size());
      }
    }
  }

  void take_products() {
    const int64_t tokens = p_.rows, width = p_.x_size, gates = kGates * hidden_;
    const int64_t firsts = sequences_.longest() > 1 ? sequences_.slot(0, 1) : tokens;
    const int64_t* row = trail_.row_of_slot;
    const auto x = [&](int64_t slot) { return p_.x.as<float>() + row[slot] * width; };
    const auto old_o = [&](int64_t slot) { return trail_.o(row[slot] - 1); };
    const auto old_h = [&](int64_t slot) -> const float* {
      return slot < firsts ? state_row(p_.h0.as<float>(), sequences_[slot])
                           : trail_.h(row[slot] - 1);
    };
    const Weights& grads = p_.grad_cell;
    float *grad_input = grads.input.as<float>(), *grad_state = grads.state.as<float>();
    float* grad_fed = grad_input ? grad_input + width : nullptr;
    sum_outer_products(p_.paired, cell_block_, trail_.dz, tokens, transposed_,
                       OuterSum{rows_of(grad_input, p_.input_size), x, width, 0},
                       OuterSum{rows_of(grad_fed, p_.input_size), old_o, hidden_, firsts},
                       OuterSum{rows_of(grad_state, hidden_), old_h, hidden_, p_.h0 ? 0 : firsts});
    sum_outer_products(p_.paired, combine_block_, trail_.du, tokens, transposed_,
                       OuterSum{rows_of(p_.grad_combine, hidden_), trail_.h, hidden_, 0});
    if (p_.grad_x) {
      const Block block(tokens, width, rank_, plan_.threads());
      const Range slots = block.rows(), own = block.columns(width);
      multiply(
          p_.paired, slots.size(), own.size(), gates,
          ByRows{rows_of(trail_.dz(slots.begin), trail_.dz.stride)},
          ByRows{rows_of(input_weight_ + own.begin, p_.input_size)},
          [&](int64_t i) { return p_.grad_x + row[slots.begin + i] * width + own.begin; },
          no_addend);
    }
    const Range own = partition(gates, rank_, plan_.threads());
    const float one = 1;
    for (float* grad : {grads.input_bias.as<float>(), grads.state_bias.as<float>()}) {
      if (!grad) continue;
      mix<float>(1, tokens, own.size(), {&one, 0, 0},
                 {trail_.dz.data + own.begin, trail_.dz.stride}, {grad + own.begin}, false);
    }
  }

  const BackwardParams& p_;
  float *const dh_, *const dc_, *const do_, *const grad_scores_;
  const SplitDots grad_attention_;          // The team's.
  const Block cell_block_, combine_block_;  // Of the weights' gradients.
  float* const transposed_;
  const Trail trail_;
  Columns state_, feed_, combine_;
};

FASTRNN_KERNEL(attention_decoder_backward) {
  const BackwardParams p{DecoderInputs(args)};
  const Sequences sequences(p, true);
  run_teams<Backward>(p, sequences, true, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
