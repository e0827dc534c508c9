// A recurrent layer's backward pass. From a wave's last step to its first, a thread turns its
// units' dh and dstate into dz, and the team's dz into dh = dz W_hh for the step before. After each
// chunk, while its dz is still in cache, come dW_ih += dz^T x, dW_hh += dz^T h and dx = dz W_ih.
//
// With a projection h = m W_hr^T, a step starts with dm = dh W_hr, and dW_hr += dh^T m. If the cell
// keeps its terms apart, a row of dz holds the input terms' gradient and then the recurrent terms'.
#include <mutex>

#include "cpu/rnn/gradient_sums.h"
#include "cpu/rnn/team.h"

namespace fastrnn {
namespace {

struct BackwardParams : RnnInputs {
  // Shaped like what they are the gradients of. Any may be null.
  Elements grad_out = typed("grad_out");
  Elements grad_cells = typed("grad_cells");
  Elements grad_hn = typed("grad_hn");
  Elements grad_cn = typed("grad_cn");
  float* grad_x = args["grad_x"];
  float* grad_h0 = args["grad_h0"];
  float* grad_c0 = args["grad_c0"];
  float* grad_peepholes = args["grad_peepholes"];
  const Value& grad_weights = args["grad_weights"];

  // Whether two directions add into the same part of grad_x. Each group and member has a lock.
  bool adds_grad_x = grad_x && input_size && directions > 1;
  mutable std::vector<std::mutex> grad_x_locks =
      std::vector<std::mutex>(adds_grad_x ? std::max(threads, 1) : 0);
};

class alignas(64) Backward : TeamMember {
 public:
  using TeamMember::kUnitGroup;

  Backward(const TeamMember& place, const BackwardParams& p, const Backward* workers, Arena& arena)
      : TeamMember(place),
        p_(p),
        inputs_(partition_vectors(p.input_size, member_, plan_.members)),
        gate_rows_(p.shape.gates * hidden_),
        dh_(take_vectors(arena, wave_size_, outputs_.size())),
        dstate_(take_vectors(arena, wave_size_, units_.size())),
        dm_(take_vectors(arena, p.proj_size ? wave_size_ : 0, units_.size())),
        chunk_sums_(take_vectors(arena, p.shape.slots + 3, units_.size())),
        dx_(take_rows(arena, p.adds_grad_x ? capacity_ : 0, inputs_.size())),
        pairs_(p.bfloat16_dot ? take_rows(arena, pair_count(capacity_),
                                          std::max(p.shape.gates * units_.size(), outputs_.size()))
                              : Matrix<float>{}),
        dz_(member_ ? workers[rank_ - 1].dz_
                    : take_rows(arena, capacity_, (1 + p.shape.keeps_terms_apart) * gate_rows_)),
        recurrent_dz_(dz_.from(0, dz_.data && p.shape.keeps_terms_apart ? gate_rows_ : 0)),
        h_(member_ ? workers[rank_ - 1].h_ : take_rows(arena, capacity_, p.output_size)),
        m_(member_ ? workers[rank_ - 1].m_
                   : take_rows(arena, p.proj_size ? capacity_ : 0, hidden_)),
        whole_dh_(member_ ? workers[rank_ - 1].whole_dh_
                          : take_rows(arena, p.proj_size ? capacity_ : 0, p.output_size)),
        recurrent_(p.bfloat16_dot, sequences_.longest() > 1, gate_rows_, outputs_.size(), arena),
        projection_(p.bfloat16_dot, sequences_.longest() > 1 && p.proj_size, p.proj_size,
                    units_.size(), arena),
        all_sums_(rank_ ? workers[0].all_sums_
                        : GradientSums(p, p.grad_weights, p.grad_peepholes, plan_.groups, arena)) {}

  void run() {
    clear_grad_x();
    for_each_task([&] {
      select_weights();
      sums_ = all_sums_.of(direction_, group_);
      first_chunk_ = true;
      for_each_wave([&](const Wave& wave) {
        start(wave);
        chunk_.walk(wave, reversed_, true, [&] { run_chunk(wave); });
        finish(wave);
      });
      if (first_chunk_) {  // No tokens: this writes zeros.
        clear_chunk_sums();
        add_parameter_gradients(0, 0);
      }
    });
    if (plan_.groups == 1) return;
    global_barrier();
    all_sums_.add_groups(rank_, plan_.threads());
  }

 private:
  void select_weights() {
    const Weights weights = p_.weights_of(direction_);
    input_ = WeightSlice::columns_of(weights.input, p_.input_size, gate_rows_, inputs_);
    recurrent_.load(
        WeightSlice::columns_of(weights.recurrent, p_.output_size, gate_rows_, outputs_));
    if (p_.proj_size) {
      projection_.load(WeightSlice::columns_of(weights.projection, hidden_, p_.proj_size, units_));
    }
  }

  void clear_grad_x() {
    const int64_t width = p_.input_size ? p_.input_size : p_.directions * gate_rows_;
    if (!p_.adds_grad_x) {
      return sequences_.zero_padding({p_.grad_x, DType::kFloat32}, width, rank_, plan_.threads());
    }
    const Range own = partition(p_.rows * width, rank_, plan_.threads());
    std::fill_n(p_.grad_x + own.begin, own.size(), 0.0f);
    global_barrier();
  }

  void clear_chunk_sums() { std::fill(chunk_sums_(0), chunk_sums_(p_.shape.slots + 3), 0.0f); }

  void start(const Wave& wave) {
    for (int64_t i = 0; i < wave.size; ++i) {
      fill_vectors(dh_(i), own_h(p_.grad_hn, wave[i]), outputs_.size());
      fill_vectors(dstate_(i), own_state(p_.grad_cn, wave[i]), units_.size());
    }
  }

  void finish(const Wave& wave) {
    for (int64_t i = 0; i < wave.size; ++i) {
      if (p_.grad_c0) convert(dstate_(i), units_.size(), own_state(p_.grad_c0, wave[i]));
      if (!p_.grad_h0) continue;
      if (!p_.shape.has_cell_state) add_into(dh_(i), dstate_(i), units_.size());
      convert(dh_(i), outputs_.size(), own_h(p_.grad_h0, wave[i]));
    }
  }

  void run_chunk(const Wave& wave) {
    clear_chunk_sums();
    for (const Step& step : chunk_.steps()) {
      if (p_.proj_size) differentiate_projection(wave, step);
      visit_cell(p_.cell, [&]<class Cell>(Cell) { differentiate_cells<Cell>(wave, step); });
      team_barrier();
      if (step.number > 0 || p_.grad_h0) carry_dh_back(wave, step);
    }
    // Step 0 comes last, and without h0 adds nothing to dW_hh.
    const Step& last = chunk_.steps().back();
    const bool stateless = last.number == 0 && !p_.h0;
    add_parameter_gradients(chunk_.tokens(), stateless ? last.first_token : chunk_.tokens());
    if (p_.grad_x) p_.input_size ? add_grad_x() : copy_dz_to_grad_x();
    team_barrier();  // The next chunk overwrites the team's rows, which others may be reading.
  }

  bool is_reset(const Wave& wave, const Step& step, int64_t i) const {
    return sequences_.is_reset(wave[i], step.number, reversed_);
  }

  // Writes the step's dm, and each token's whole dh and the h that it started from.
  void differentiate_projection(const Wave& wave, const Step& step) {
    const int64_t size = outputs_.size();
    for (int64_t i = 0; i < step.running; ++i) {
      const int64_t token = step.first_token + i;
      const Elements grad_out = token_row(p_.grad_out, p_.proj_size, token, outputs_.begin);
      float *dh = whole_dh_(token) + outputs_.begin, *h = h_(token) + outputs_.begin;
      for (int64_t own = 0; own < size; own += kLanes) {
        store(dh + own, load(dh_(i) + own) + load_or_zero(grad_out, own, size - own));
      }
      const Elements before =
          step.number ? Elements(cache_row(wave, i, step.number - 1, cached_h()), DType::kFloat32)
                      : own_h(p_.h0, wave[i]);
      fill_vectors(h, is_reset(wave, step, i) ? nullptr : before, size);
      if (p_.state_mask) scale_vectors(h, own_h(p_.state_mask, wave[i]), size);
    }
    team_barrier();
    projection_.multiply(step.running, whole_dh_.from(step.first_token), dm_);
  }

  template <class Cell>
  [[gnu::noinline]] void differentiate_cells(const Wave& wave, const Step& step) {
    const Cells<Cell> cells = own_cells<Cell>();
    const bool prefetches = worth_prefetching();
    for (int64_t i = 0; i < step.running; ++i) {
      if (const int64_t later = i + kRowsAhead; prefetches && later < step.running) {
        if (step.number) prefetch_cache<Cell>(wave, later, step.number - 1);
        prefetch_output(p_.grad_out, step.first_token + later);
      }
      differentiate_token(cells, wave, step, i);
    }
  }

  // Writes the token's dz, and the h that it started from or, with a projection, its m.
  template <class Cell>
  FASTRNN_INLINE void differentiate_token(const Cells<Cell> cells, const Wave& wave,
                                          const Step& step, int64_t i) {
    const Sequence& sequence = wave[i];
    const int64_t token = step.first_token + i, begin = units_.begin, hidden = hidden_;
    const bool reset = is_reset(wave, step, i), projected = Cell::kHasCellState && p_.proj_size;
    const float* cached = cache_row(wave, i, step.number, begin);
    const float* before =
        reset || !step.number ? nullptr : cache_row(wave, i, step.number - 1, begin);
    const bool starts = !reset && !step.number;
    const Elements h0 = starts ? own_h(p_.h0, sequence) : nullptr;
    const Elements first_state = starts ? own_state(p_.first_state(), sequence) : nullptr;
    const Elements grad_out = projected ? nullptr : token_row(p_.grad_out, hidden, token, begin);
    const Elements grad_cells =
        Cell::kHasCellState ? token_row(p_.grad_cells, hidden, token, begin) : nullptr;
    const float* dh_row = projected ? dm_(i) : dh_(i);
    float *dstate_row = dstate_(i), *h_row = (projected ? m_(token) : h_(token)) + begin;
    float *dz_row = dz_(token) + begin, *recurrent_row = recurrent_dz_(token) + begin;
    const auto sums = rows_of(chunk_sums_.data, chunk_sums_.stride);
    for (int64_t own = 0; own < cells.size; own += kLanes) {
      const int64_t count = cells.size - own;
      const Vec old_state =
          before ? cells.cached_state(before, own) : load_or_zero(first_state, own, count);
      const float* source = projected ? cached : before;
      store(h_row + own, source ? cells.cached_output(source, own) : load_or_zero(h0, own, count));

      const Vec dh = load(dh_row + own) + load_or_zero(grad_out, own, count);
      Vec dstate = load(dstate_row + own) + load_or_zero(grad_cells, own, count);
      const auto dz = cells.differentiate(cached, own, old_state, dh, dstate);
      store(dstate_row + own, reset ? Vec{} : dstate);
#pragma GCC unroll 4
      for (int gate = 0; gate < Cell::kGates; ++gate) {
        store(dz_row + gate * hidden + own, dz[gate], count);
        if constexpr (kKeepsTermsApart<Cell>) {
          store(recurrent_row + gate * hidden + own, dz[Cell::recurrent_slot(gate)], count);
        }
      }
      const auto add_to_sum = [&](int n, Vec term) {
        store(sums(n) + own, load(sums(n) + own) + term);
      };
#pragma GCC unroll 4
      for (int slot = 0; slot < Cell::kSlots; ++slot) add_to_sum(slot, dz[slot]);
      if constexpr (Cell::kHasCellState) {
        if (!cells.peephole_rows) continue;
        add_to_sum(Cell::kSlots, dz[0] * old_state);
        add_to_sum(Cell::kSlots + 1, dz[1] * old_state);
        add_to_sum(Cell::kSlots + 2, dz[3] * cells.cached_state(cached, own));
      }
    }
    if (p_.state_mask && !projected)
      scale_vectors(h_row, own_h(p_.state_mask, sequence), cells.size);
  }

  void carry_dh_back(const Wave& wave, const Step& step) {
    recurrent_.multiply(step.running, recurrent_dz_.from(step.first_token), dh_);
    if (!p_.resets && !p_.state_mask) return;
    for (int64_t i = 0; i < step.running; ++i) {
      if (is_reset(wave, step, i)) {
        std::fill_n(dh_(i), outputs_.size(), 0.0f);
      } else if (p_.state_mask) {
        scale_vectors(dh_(i), own_h(p_.state_mask, wave[i]), outputs_.size());
      }
    }
  }

  // For this member's units. Only the chunk's first `stateful` tokens started from a nonzero h.
  void add_parameter_gradients(int64_t tokens, int64_t stateful) {
    const int gates = p_.shape.gates;
    const bool fresh = std::exchange(first_chunk_, false);
    WeightGradient gradient{gates, hidden_, units_, dz_, pairs_};
    gradient.prepare(tokens);
    gradient.add(sums_[kInputWeight], fresh, tokens, p_.input_size, p_.x, p_.input_size,
                 chunk_.rows());
    if (p_.shape.keeps_terms_apart) {
      gradient.dz = recurrent_dz_;
      gradient.prepare(stateful);
    }
    gradient.add(sums_[kRecurrentWeight], fresh, stateful, p_.output_size,
                 {h_.data, DType::kFloat32}, h_.stride);
    if (sums_[kProjection]) {
      gradient = {1, p_.proj_size, outputs_, whole_dh_, pairs_};
      gradient.prepare(tokens);
      gradient.add(sums_[kProjection], fresh, tokens, hidden_, {m_.data, DType::kFloat32},
                   m_.stride);
    }

    const auto add_unit_sums = [&](Parameter parameter, int row, int source) {
      if (!sums_[parameter]) return;
      float* sum = sums_[parameter] + row * hidden_ + units_.begin;
      if (fresh) return convert(chunk_sums_(source), units_.size(), sum);
      add_into(sum, chunk_sums_(source), units_.size());
    };
    for (int gate = 0; gate < gates; ++gate) {
      add_unit_sums(kInputBias, gate, gate);
      add_unit_sums(kRecurrentBias, gate,
                    visit_cell(p_.cell, [&](auto cell) { return cell.recurrent_slot(gate); }));
    }
    for (int row = 0; row < 3; ++row) add_unit_sums(kPeepholes, row, p_.shape.slots + row);
  }

  void copy_dz_to_grad_x() {
    for (int64_t token = 0; token < chunk_.tokens(); ++token) {
      const float* from = dz_(token) + units_.begin;
      float* to = token_row(p_.grad_x, gate_rows_, token, units_.begin);
      for (int64_t at = 0; at < gate_rows_; at += hidden_)
        std::copy_n(from + at, units_.size(), to + at);
    }
  }

  // For this member's part of the input's columns.
  void add_grad_x() {
    const Matrix<float> grad_x = chunk_.rows_in(p_.grad_x + inputs_.begin, p_.input_size);
    multiply_by(input_, p_.bfloat16_dot, chunk_.tokens(), dz_, p_.adds_grad_x ? dx_ : grad_x);
    if (!p_.adds_grad_x) return;
    // Whichever direction comes first, (0 + a) + b is exactly (0 + b) + a, so results repeat.
    const std::lock_guard lock(p_.grad_x_locks[group_ * plan_.members + member_]);
    for (int64_t token = 0; token < chunk_.tokens(); ++token) {
      add_into(grad_x(token), dx_(token), inputs_.size());
    }
  }

  const BackwardParams& p_;
  const Range inputs_;
  const int64_t gate_rows_;
  const Matrix<float> dh_, dstate_, dm_;  // For each sequence of the wave.
  const Matrix<float> chunk_sums_;        // Of each slot's and each peephole's gradient.
  const Matrix<float> dx_, pairs_;
  const Matrix<float> dz_, recurrent_dz_, h_, m_, whole_dh_;  // The team's, for each token.
  WeightSlice input_;
  StepWeight recurrent_, projection_;
  const GradientSums all_sums_;
  Sums sums_{};
  bool first_chunk_ = true;
};

FASTRNN_KERNEL(rnn_backward) {
  const BackwardParams p{{{args}}};
  const Sequences sequences(p, true);
  if (p.grad_x) prefer_huge_pages(p.grad_x, p.rows * p.input_size * sizeof(float));
  for (int direction = 0; direction < p.directions; ++direction) {
    const Weights grads = Weights::of(p.grad_weights, direction, p.directions, p.proj_size);
    const int64_t column_bytes = p.shape.gates * p.hidden_size * sizeof(float);
    if (grads.input) prefer_huge_pages(grads.input.as<char>(), p.input_size * column_bytes);
    if (grads.recurrent)
      prefer_huge_pages(grads.recurrent.as<char>(), p.output_size * column_bytes);
  }
  run_teams<Backward>(p, sequences, true, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
