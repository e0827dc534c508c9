// A recurrent layer's forward pass. For each chunk, a thread computes z = x W_ih^T + b for its
// units in one matmul. Each step then adds h W_hh^T and applies the cell while z is still in cache.
// With a projection, the team then multiplies the cell's output m by W_hr^T to get h.
#pragma once

#include "cpu/rnn/team.h"

namespace fastrnn {

struct ForwardParams : RnnInputs {
  Elements out = typed("out");      // [rows, D * S]
  Elements cells = typed("cells");  // [rows, D * H], or null.
  Elements hn = typed("hn");        // [D, B, S]
  Elements cn = typed("cn");        // [D, B, H], or null.
};

// What one thread asks of the weights.
struct WeightRequest {
  Range units, outputs;  // Its part of the cells, and of h.
  bool reused;           // Whether enough rows meet the recurrent weights to pay for packing them.
  int64_t most_rows;     // In one matmul.
};

// `LayerWeights` is a thread's access to the weights, in whatever format they are kept:
//
//   kUnitGroup                  The ranges of a request start at multiples of this.
//   LayerWeights(params, request, arena)
//   select(direction)           Comes before any of the following.
//   columns(), column(gate, u)  The width of a row of gate terms, and the place in it of the
//                               vector that starts at the request's unit u.
//   multiply_input(rows, x, picks, z)      z = x[picks] W_ih^T + b_ih, plus b_hh unless the cell
//                                          keeps its terms apart.
//   recurrent_bias()                       If it does: b_hh as a row of gate terms.
//   multiply_recurrent(rows, h, z, addend) z = h W_hh^T + addend.
//   project(rows, m, h)                    h = m W_hr^T, for the request's outputs.
//   stays_in_cache()            Whether to multiply by W_hh several times a step.
template <class LayerWeights>
class alignas(64) Forward : TeamMember {
 public:
  static constexpr int kUnitGroup = LayerWeights::kUnitGroup;

  template <class Params>
  Forward(const TeamMember& place, const Params& p, const Forward* workers, Arena& arena)
      : TeamMember(place),
        p_(p),
        weights_(p, WeightRequest{units_, outputs_, worth_packing(), capacity_}, arena),
        z_(take_rows(arena, capacity_, weights_.columns())),
        recurrent_(take_rows(arena, p.shape.keeps_terms_apart * wave_size_, weights_.columns())),
        state_(take_vectors(arena, wave_size_, units_.size())),
        h_(member_ ? workers[rank_ - 1].h_ : take_rows(arena, 2 * wave_size_, p.output_size)),
        m_(member_ ? workers[rank_ - 1].m_
                   : take_rows(arena, p.proj_size ? wave_size_ : 0, hidden_)) {}

  void run() {
    if (p_.cache && plan_.members > 1) fault_in_cache();
    sequences_.zero_padding(p_.out, p_.directions * p_.output_size, rank_, plan_.threads());
    sequences_.zero_padding(p_.cells, p_.directions * hidden_, rank_, plan_.threads());
    for_each_task([&] {
      weights_.select(direction_);
      for_each_wave([&](const Wave& wave) {
        start(wave);
        chunk_.walk(wave, reversed_, false, [&] { run_chunk(wave); });
      });
    });
  }

 private:
  // Rows are done in blocks that keep their z in cache and reuse each panel several times. Weights
  // too many to stay in cache themselves are read only once a step.
  static constexpr int64_t kBlockRows = 8 * kTileRows;

  // h alternates between two buffers, as the team reads one step's while it writes the next.
  Matrix<float> h_before(int64_t step) const { return h_.from((step & 1) * wave_size_); }

  void start(const Wave& wave) {
    for (int64_t i = 0; i < wave.size; ++i) {
      const Elements h0 = own_h(p_.h0, wave[i]), mask = own_h(p_.state_mask, wave[i]);
      float* h = h_before(0)(i) + outputs_.begin;
      fill_vectors(state_(i), own_state(p_.first_state(), wave[i]), units_.size());
      fill_vectors(h, h0, outputs_.size());
      if (wave[i].length == 0) {
        convert(h, outputs_.size(), own_h(p_.hn, wave[i]));
        if (p_.cn) convert(state_(i), units_.size(), own_state(p_.cn, wave[i]));
      }
      if (mask) scale_vectors(h, mask, outputs_.size());
    }
    if (p_.resets) apply_resets(wave, 0);
    team_barrier();
  }

  // Zeroes the states that this step must not see.
  void apply_resets(const Wave& wave, int64_t step) {
    for (int64_t i = 0; i < wave.size && step < wave[i].length; ++i) {
      if (!sequences_.is_reset(wave[i], step, reversed_)) continue;
      std::fill_n(state_(i), units_.size(), 0.0f);
      std::fill_n(h_before(step)(i) + outputs_.begin, outputs_.size(), 0.0f);
    }
  }

  void copy_preprojected() {
    const int gates = p_.shape.gates;
    for (int64_t token = 0; token < chunk_.tokens(); ++token) {
      const Elements from = token_row(p_.x, gates * hidden_, token, units_.begin);
      for (int gate = 0; gate < gates; ++gate) {
        for (int64_t own = 0; own < units_.size(); own += kLanes) {
          const int64_t count = units_.size() - own;
          store(z_(token) + weights_.column(gate, own), load(from + gate * hidden_ + own, count),
                count);
        }
      }
    }
  }

  void run_chunk(const Wave& wave) {
    if (p_.input_size) {
      weights_.multiply_input(chunk_.tokens(), p_.x, chunk_.rows(), z_);
    } else {
      copy_preprojected();
    }
    for (const Step& step : chunk_.steps()) {
      const int64_t blocks = weights_.stays_in_cache() ? ceil_div(step.running, kBlockRows) : 1;
      for (int64_t block = 0; block < blocks; ++block) {
        const Range rows = partition(step.running, block, blocks);
        const Matrix<const float> recurrent = multiply_recurrent(step, rows);
        visit_cell(p_.cell,
                   [&]<class Cell>(Cell) { run_cells<Cell>(wave, step, rows, recurrent); });
      }
      if (p_.proj_size) project(wave, step);
      if (p_.resets) apply_resets(wave, step.number + 1);
      team_barrier();
    }
  }

  // Adds the recurrent terms of these rows to z, or returns them if the cell keeps them apart.
  Matrix<const float> multiply_recurrent(const Step& step, Range rows) {
    const bool apart = p_.shape.keeps_terms_apart;
    const Matrix<float> out = apart ? recurrent_ : z_.from(step.first_token + rows.begin);
    const AddendRows addend = apart ? AddendRows{weights_.recurrent_bias()} : out;
    if (step.number == 0 && !p_.h0) return addend;
    weights_.multiply_recurrent(rows.size(), h_before(step.number).from(rows.begin), out, addend);
    return out;
  }

  template <class Cell>
  [[gnu::noinline]] void run_cells(const Wave& wave, const Step& step, Range rows,
                                   Matrix<const float> recurrent) {
    const Cells<Cell> cells = own_cells<Cell>();
    const bool prefetches = worth_prefetching();
    const Matrix<float> outputs =
        (p_.proj_size ? m_ : h_before(step.number + 1)).from(0, units_.begin);
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      if (prefetches) {
        prefetch_output(p_.out, step.first_token + i);
        if (i + kRowsAhead < step.running) prefetch_cache<Cell>(wave, i + kRowsAhead, step.number);
      }
      const float *z = z_(step.first_token + i), *apart = recurrent(i - rows.begin);
      const auto slots = [&](int64_t own) __attribute__((always_inline)) {
        auto sums = cells.slots_of([&](int gate) { return load(z + weights_.column(gate, own)); });
        if constexpr (kKeepsTermsApart<Cell>) {
#pragma GCC unroll 4
          for (int gate = 0; gate < Cell::kGates; ++gate) {
            sums[Cell::recurrent_slot(gate)] += load(apart + weights_.column(gate, own));
          }
        }
        return sums;
      };
      cells.advance(slots, state_(i), outputs(i), cache_row(wave, i, step.number, units_.begin));
    }
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      float *state = state_(i), *output = outputs(i);
      const auto output_at = [&](int64_t own) { return cells.output(state, output, own); };
      if (Cell::kHasCellState && p_.proj_size) {
        for (int64_t own = 0; own < cells.size; own += kLanes) store(output + own, output_at(own));
      } else {
        emit(wave[i], step, i, output, output_at);
      }
      if constexpr (Cell::kHasCellState) emit_cell_state(wave[i], step, i);
    }
  }

  void project(const Wave& wave, const Step& step) {
    team_barrier();
    const Matrix<float> next_h = h_before(step.number + 1).from(0, outputs_.begin);
    weights_.project(step.running, m_, next_h);
    for (int64_t i = 0; i < step.running; ++i) {
      float* h = next_h(i);
      if (p_.cache) convert(h, outputs_.size(), cache_row(wave, i, step.number, cached_h()));
      emit(wave[i], step, i, h, [&](int64_t own) { return load(h + own); });
    }
  }

  // Writes this member's part of a token's h, which is h_at(own), to wherever it goes.
  template <class HAt>
  FASTRNN_INLINE void emit(const Sequence& sequence, const Step& step, int64_t i, float* next_h,
                           HAt h_at) {
    const int64_t size = outputs_.size();
    const Elements out = token_row(p_.out, p_.output_size, step.first_token + i, outputs_.begin);
    for (int64_t own = 0; own < size; own += kLanes) {
      const Vec h = h_at(own);
      store(next_h + own, h);
      store(out + own, h, size - own);
    }
    if (step.number == sequence.length - 1) convert(next_h, size, own_h(p_.hn, sequence));
    if (p_.state_mask) scale_vectors(next_h, own_h(p_.state_mask, sequence), size);
  }

  FASTRNN_INLINE void emit_cell_state(const Sequence& sequence, const Step& step, int64_t i) {
    if (const Elements cells = token_row(p_.cells, hidden_, step.first_token + i, units_.begin)) {
      convert(state_(i), units_.size(), cells);
    }
    if (step.number == sequence.length - 1) {
      convert(state_(i), units_.size(), own_state(p_.cn, sequence));
    }
  }

  const ForwardParams& p_;
  LayerWeights weights_;
  const Matrix<float> z_, recurrent_, state_;
  const Matrix<float> h_, m_;  // The team's.
};

}  // namespace fastrnn
