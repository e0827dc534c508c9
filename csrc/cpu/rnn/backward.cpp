// The LSTM's backward pass. From a wave's last step to its first, a thread turns its units' dh and
// dc into dz, and the team's dz into dh = dz W_hh for the step before. After each chunk, while its
// dz is still in cache, come dW_ih += dz^T x, dW_hh += dz^T h and dx = dz W_ih.
//
// Each group sums its own weight gradients. The groups are added at the end, in order.
#include <array>
#include <mutex>

#include "cpu/rnn/team.h"

namespace fastrnn {
namespace {

struct BackwardParams : LstmInputs {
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

  // One for each group and member: the two directions add into the same part of grad_x.
  mutable std::vector<std::mutex> grad_x_locks = std::vector<std::mutex>(std::max(threads, 1));
};

// The gradients of one direction's parameters, from one group.
enum Parameter { kInputWeight, kStateWeight, kBias, kPeepholes, kParameters };
using Sums = std::array<float*, kParameters>;

void add_into(float* to, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, load(to + i, count - i) + load(from + i, count - i), count - i);
  }
}

class alignas(64) Backward : TeamMember {
 public:
  Backward(const TeamMember& place, const BackwardParams& p, const Backward* workers, Arena& arena)
      : TeamMember(place),
        p_(p),
        inputs_(own_share(p.input_size)),
        own_stride_(round_up(units_.size(), kLanes)),
        dz_stride_(padded_stride(kGates * hidden_)),
        h_stride_(padded_stride(hidden_)),
        dx_stride_(padded_stride(inputs_.size())),
        pairs_stride_(padded_stride(kGates * units_.size())),
        dh_(arena.take<float>(wave_size_ * own_stride_)),
        dc_(arena.take<float>(wave_size_ * own_stride_)),
        chunk_sums_(arena.take<float>((kGates + 3) * own_stride_)),
        dx_(p.grad_x && p.input_size && p.directions > 1 ? arena.take<float>(capacity_ * dx_stride_)
                                                         : nullptr),
        dz_pairs_(p.paired ? arena.take<float>(pair_count(capacity_) * pairs_stride_) : nullptr),
        panels_(sequences_.longest() > 1
                    ? arena.take<float>(PackedMatrix::floats(kGates * hidden_, units_.size()))
                    : nullptr),
        dz_(member_ ? workers[rank_ - 1].dz_ : arena.take<float>(capacity_ * dz_stride_)),
        h_(member_ ? workers[rank_ - 1].h_ : arena.take<float>(capacity_ * h_stride_)),
        spare_sums_(rank_ ? workers[0].spare_sums_
                          : arena.take<float>((plan_.groups - 1) * p.directions * sums_size())) {}

  void run() {
    clear_grad_x();
    for_each_task([&] {
      with_own_columns([&](const auto& columns) {
        if (panels_) packed_.emplace(p_.paired, columns, kGates * hidden_, units_.size(), panels_);
      });
      sums_ = sums_of(direction_, group_);
      first_chunk_ = true;
      for_each_wave([&](const Wave& wave) {
        start(wave);
        chunk_.walk(wave, backwards_, true, [&] { run_chunk(wave); });
        finish(wave);
      });
      if (first_chunk_) add_parameter_gradients(0, 0);  // No tokens: this writes zeros.
    });
    meet_all();
    for (int direction = 0; direction < p_.directions; ++direction) gather_sums(direction);
  }

 private:
  int64_t size_of(int parameter) const {
    const int64_t per_unit[] = {kGates * p_.input_size, kGates * hidden_, kGates, 3};
    return per_unit[parameter] * hidden_;
  }

  int64_t sums_size() const {
    int64_t size = 0;
    for (int parameter = 0; parameter < kParameters; ++parameter) {
      size += round_up(size_of(parameter), 16);
    }
    return size;
  }

  // Group 0 sums straight into the results.
  Sums sums_of(int direction, int group) const {
    const Weights grads = Weights::of(p_.grad_weights, direction, p_.directions);
    Sums sums{grads.input.as<float>(), grads.state.as<float>(),
              (grads.input_bias ? grads.input_bias : grads.state_bias).as<float>(),
              p_.grad_peepholes ? p_.grad_peepholes + direction * size_of(kPeepholes) : nullptr};
    if (group == 0) return sums;
    float* spare = spare_sums_ + ((group - 1) * p_.directions + direction) * sums_size();
    for (int parameter = 0; parameter < kParameters; ++parameter) {
      if (sums[parameter]) sums[parameter] = spare;
      spare += round_up(size_of(parameter), 16);
    }
    return sums;
  }

  void gather_sums(int direction) {
    const Sums total = sums_of(direction, 0);
    for (int group = 1; group < plan_.groups; ++group) {
      const Sums part = sums_of(direction, group);
      for (int parameter = 0; parameter < kParameters; ++parameter) {
        const Range own = partition(size_of(parameter), rank_, plan_.threads());
        if (!total[parameter]) continue;
        add_into(total[parameter] + own.begin, part[parameter] + own.begin, own.size());
      }
    }
    const Weights grads = Weights::of(p_.grad_weights, direction, p_.directions);
    if (grads.input_bias && grads.state_bias) {
      const Range own = partition(size_of(kBias), rank_, plan_.threads());
      convert(grads.input_bias + own.begin, own.size(), grads.state_bias + own.begin);
    }
  }

  void clear_grad_x() {
    const int64_t width = p_.input_size ? p_.input_size : p_.directions * kGates * hidden_;
    if (!dx_)
      return sequences_.zero_padding({p_.grad_x, DType::kFloat32}, width, rank_, plan_.threads());
    const Range own = partition(p_.rows * width, rank_, plan_.threads());
    std::fill_n(p_.grad_x + own.begin, own.size(), 0.0f);
    meet_all();
  }

  // Calls body(this member's columns of W_hh).
  template <class Body>
  void with_own_columns(Body body) const {
    weights_.state.visit([&](auto* all) { body(ByRows{rows_of(all + units_.begin, hidden_)}); });
  }

  void start(const Wave& wave) {
    for (int64_t i = 0; i < wave.size; ++i) {
      const Elements dh = state_row(p_.grad_hn, wave[i]), dc = state_row(p_.grad_cn, wave[i]);
      for (int64_t own = 0; own < units_.size(); own += kLanes) {
        const int64_t unit = units_.begin + own, count = units_.end - unit;
        store(dh_ + i * own_stride_ + own, load_or_zero(dh, unit, count));
        store(dc_ + i * own_stride_ + own, load_or_zero(dc, unit, count));
      }
    }
  }

  void finish(const Wave& wave) {
    for (int64_t i = 0; i < wave.size; ++i) {
      for (const auto& [from, to] : {std::pair{dh_, p_.grad_h0}, std::pair{dc_, p_.grad_c0}}) {
        if (!to) continue;
        std::copy_n(from + i * own_stride_, units_.size(), state_row(to, wave[i]) + units_.begin);
      }
    }
  }

  void run_chunk(const Wave& wave) {
    std::fill_n(chunk_sums_, (kGates + 3) * own_stride_, 0.0f);
    for (const Step& step : chunk_.steps()) {
      for (int64_t i = 0; i < step.running; ++i) differentiate_cell(wave, step, i);
      meet_team();
      if (step.number > 0 || p_.grad_h0) carry_dh_back(wave, step);
    }
    // Step 0 comes last, and without h0 adds nothing to dW_hh.
    const Step& last = chunk_.steps().back();
    const bool stateless = last.number == 0 && !p_.h0;
    add_parameter_gradients(chunk_.tokens(), stateless ? last.first_token : chunk_.tokens());
    if (p_.grad_x) p_.input_size ? add_grad_x() : copy_dz_to_grad_x();
    meet_team();  // The next chunk overwrites dz and h, which the others may still be reading.
  }

  // Writes the token's dz, and the h that its step started from.
  void differentiate_cell(const Wave& wave, const Step& step, int64_t i) {
    const Sequence& sequence = wave[i];
    const int64_t token = step.first_token + i, hidden = hidden_, stride = own_stride_;
    const bool cut = sequences_.is_cut(sequence, step.number, backwards_);
    const bool first = step.number == 0;
    const float* cached = cache_row(wave, i, step.number);
    const float* before = cut || first ? nullptr : cache_row(wave, i, step.number - 1);
    const Elements h0 = cut ? nullptr : state_row(p_.h0, sequence);
    const Elements c0 = cut ? nullptr : state_row(p_.c0, sequence);
    const Elements mask = state_row(p_.state_mask, sequence);
    const Elements grad_out = output_row(p_.grad_out, token);
    const Elements grad_cells = output_row(p_.grad_cells, token);
    float *dh_row = dh_ + i * stride, *dc_row = dc_ + i * stride;
    float *dz_row = dz_ + token * dz_stride_, *h_row = h_ + token * h_stride_;
    for (int64_t own = 0, size = units_.size(); own < size; own += kLanes) {
      const int64_t unit = units_.begin + own, count = size - own;
      const auto part = [&](const float* row, int n) {
        return load(row + n * hidden + unit, count);
      };
      const Vec c = before ? part(before, 4) : load_or_zero(c0, unit, count);
      const Vec h =
          before ? hidden_state<VectorMath>(part(before, 3), c) : load_or_zero(h0, unit, count);
      store(h_row + unit, mask ? h * load(mask + unit, count) : h);

      const Gates<Vec> gates{part(cached, 0), part(cached, 1), part(cached, 2), part(cached, 3)};
      const Vec next_c = part(cached, 4);
      const Vec dh = load(dh_row + own) + load_or_zero(grad_out, unit, count);
      Vec dc = load(dc_row + own) + load_or_zero(grad_cells, unit, count);
      const auto peepholes = load_peepholes(peepholes_, hidden, unit, count);
      const Gates<Vec> dz = cell_backward<VectorMath>(gates, c, next_c, dh, dc, peepholes);
      store(dc_row + own, cut ? Vec{} : dc);

      const auto add_to_sum = [&](int n, Vec term) {
        float* sum = chunk_sums_ + n * stride + own;
        store(sum, load(sum) + term);
      };
      const Vec by_gate[kGates] = {dz.i, dz.f, dz.g, dz.o};
      for (int gate = 0; gate < kGates; ++gate) {
        store(dz_row + gate * hidden + unit, by_gate[gate], count);
        add_to_sum(gate, by_gate[gate]);
      }
      if (peepholes.used) {
        add_to_sum(kGates, dz.i * c);
        add_to_sum(kGates + 1, dz.f * c);
        add_to_sum(kGates + 2, dz.o * next_c);
      }
    }
  }

  void carry_dh_back(const Wave& wave, const Step& step) {
    const ByRows dz{rows_of(dz_ + step.first_token * dz_stride_, dz_stride_)};
    const auto dh = rows_of(dh_, own_stride_);
    if (packed_) {
      packed_->multiply(step.running, dz, dh, no_addend);
    } else {
      with_own_columns([&](const auto& columns) {
        multiply(p_.paired, step.running, units_.size(), kGates * hidden_, dz, columns, dh,
                 no_addend);
      });
    }
    if (!p_.resets && !p_.state_mask) return;
    for (int64_t i = 0; i < step.running; ++i) {
      if (sequences_.is_cut(wave[i], step.number, backwards_)) {
        std::fill_n(dh(i), units_.size(), 0.0f);
      } else if (const Elements mask = state_row(p_.state_mask, wave[i])) {
        for (int64_t own = 0; own < units_.size(); own += kLanes) {
          store(dh(i) + own,
                load(dh(i) + own) * load(mask + units_.begin + own, units_.size() - own));
        }
      }
    }
  }

  // For this member's units. Only the chunk's first `stateful` tokens started from a nonzero h.
  void add_parameter_gradients(int64_t tokens, int64_t stateful) {
    const int64_t size = units_.size();
    const auto gate_row = [&](int64_t i) { return i / size * hidden_ + units_.begin + i % size; };
    const Strided dz_transposed{[&](int64_t i) { return dz_ + gate_row(i); }, dz_stride_};
    if constexpr (kHasPairs) {
      for (int gate = 0; p_.paired && gate < kGates; ++gate) {
        pair_rows(rows_of(dz_ + gate * hidden_ + units_.begin, dz_stride_), tokens, size,
                  {dz_pairs_ + gate * size, pairs_stride_});
      }
    }
    const auto add_product = [&]<class Right>(float* sum, int64_t width, int64_t depth,
                                              const Right& right) {
      if (!sum || width == 0) return;
      const auto out = [&](int64_t i) { return sum + gate_row(i) * width; };
      const auto earlier = [&](int64_t i) { return first_chunk_ ? nullptr : out(i); };
      if constexpr (kMayPair<Right>) {
        if (p_.paired) {
          return multiply(kGates * size, width, pair_count(depth),
                          Strided{rows_of(dz_pairs_, 1), pairs_stride_}, right_pairs(right, depth),
                          out, earlier);
        }
      }
      multiply(kGates * size, width, depth, dz_transposed, right, out, earlier);
    };
    const int64_t width = p_.input_size;
    p_.x.visit([&](const auto* x) {
      add_product(sums_[kInputWeight], width, tokens, ByRows{chunk_.rows_in(x, width)});
    });
    add_product(sums_[kStateWeight], hidden_, stateful, ByRows{rows_of(h_, h_stride_)});

    for (int n = 0; n < kGates + 3; ++n) {
      float* sum = sums_[n < kGates ? kBias : kPeepholes];
      if (!sum) continue;
      sum += n % kGates * hidden_ + units_.begin;
      if (first_chunk_) std::fill_n(sum, size, 0.0f);
      if (tokens) add_into(sum, chunk_sums_ + n * own_stride_, size);
    }
    first_chunk_ = false;
  }

  void copy_dz_to_grad_x() {
    for (int64_t token = 0; token < chunk_.tokens(); ++token) {
      const float* from = dz_ + token * dz_stride_ + units_.begin;
      float* to = preprojected_row(p_.grad_x, token) + units_.begin;
      for (int gate = 0; gate < kGates; ++gate) {
        std::copy_n(from + gate * hidden_, units_.size(), to + gate * hidden_);
      }
    }
  }

  // For this member's share of the input's columns.
  void add_grad_x() {
    const auto grad_x = chunk_.rows_in(p_.grad_x + inputs_.begin, p_.input_size);
    const auto dx = rows_of(dx_, dx_stride_);
    weights_.input.visit([&](const auto* weight) {
      multiply(
          p_.paired, chunk_.tokens(), inputs_.size(), kGates * hidden_,
          ByRows{rows_of(dz_, dz_stride_)}, ByRows{rows_of(weight + inputs_.begin, p_.input_size)},
          [&](int64_t token) { return dx_ ? dx(token) : grad_x(token); }, no_addend);
    });
    if (!dx_) return;
    // Whichever direction comes first, (0 + a) + b is exactly (0 + b) + a, so results repeat.
    const std::lock_guard lock(p_.grad_x_locks[group_ * plan_.members + member_]);
    for (int64_t token = 0; token < chunk_.tokens(); ++token) {
      add_into(grad_x(token), dx(token), inputs_.size());
    }
  }

  const BackwardParams& p_;
  const Range inputs_;
  const int64_t own_stride_, dz_stride_, h_stride_, dx_stride_, pairs_stride_;
  float *const dh_, *const dc_;
  float* const chunk_sums_;  // Of the four biases' and three peepholes' gradients.
  float *const dx_, *const dz_pairs_, *const panels_;
  float *const dz_, *const h_;  // The team's.
  float* const spare_sums_;     // Of every group but the first.
  std::optional<PackedMatrix> packed_;
  Sums sums_{};
  bool first_chunk_ = true;
};

FASTRNN_KERNEL(rnn_backward) {
  const BackwardParams p{{{args}}};
  const Sequences sequences(p, true);
  if (p.grad_x) prefer_huge_pages(p.grad_x, p.rows * p.input_size * sizeof(float));
  for (int direction = 0; direction < p.directions; ++direction) {
    const Weights grads = Weights::of(p.grad_weights, direction, p.directions);
    const int64_t column_bytes = kGates * p.hidden_size * sizeof(float);
    if (grads.input) prefer_huge_pages(grads.input.as<char>(), p.input_size * column_bytes);
    if (grads.state) prefer_huge_pages(grads.state.as<char>(), p.hidden_size * column_bytes);
  }
  run_teams<Backward>(p, sequences, true, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
