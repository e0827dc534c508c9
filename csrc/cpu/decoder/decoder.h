// What both passes of the attentional decoder share. `Decoder` in
// fastrnn/reference/attention_decoder.py defines the arguments. A step is
//
//   h, c = cell(x W_x^T + o W_o^T + h W_hh^T + b, c)    where W_ih = [W_x, W_o]
//   y = tanh(softmax(keys h) values + h W_c^T)          o = dropout(y)
//
// The target rows are the sequences of an LSTM layer, and threads form the same teams. A member
// owns a range of hidden units, in the keys and values too. So it has only a part of each score:
// members publish their parts, and each adds them up and takes the softmax for itself.
#pragma once

#include "cpu/attention/matmuls.h"
#include "cpu/attention/softmax.h"
#include "cpu/rnn/team.h"

namespace fastrnn {

constexpr int kLstmGates = LstmCell::kGates;

// Every tensor arrives in float32, whatever the dtype that sets the matmuls' precision.
struct DecoderInputs : RnnInputs {
  explicit DecoderInputs(const Args& args)
      : RnnInputs{{args}, DType::kFloat32, CellKind::kLstm, 0} {}

  int64_t x_size = input_size - hidden_size;  // E. The cell's input is [x, o].
  const float* keys = args["keys"];           // [source_rows, H]
  const float* values = args["values"];
  Elements weight_combine = typed("weight_combine");  // [H, H]
  const uint8_t* keep = args["keep"];                 // [rows, H], or null.
  float keep_scale = args["keep_scale"];
  TokenRows sources{args["source_offsets"], nullptr, batch, 0, args["source_rows"]};
  int64_t longest_source = (sources.require_valid(), sources.longest());

  RnnWork work(const Sequences& sequences, bool backward) const {
    RnnWork work = RnnInputs::work(sequences, backward);
    work.input_size = x_size;
    work.step_weights = (2 * kLstmGates + 1) * hidden_size;  // W_hh, W_o and W_c.
    work.barriers = 2;
    work.sums_by_group = false;
    return work;
  }

  // Behind the LSTM's cache comes y, as [rows, H].
  float* cached_y() const { return cache ? cache + rows * cache_stride : nullptr; }

  // x where dropout spares entry `at` of the output, scaled; zero times x elsewhere.
  FASTRNN_INLINE Vec drop(Vec x, int64_t at, int64_t count) const {
    if (!keep) return x;
    uint8_t bytes[kLanes] = {};
    count >= kLanes ? memcpy(bytes, keep + at, kLanes) : memcpy(bytes, keep + at, count);
    IntVec spared;
    for (int i = 0; i < kLanes; ++i) spared[i] = bytes[i];
    return x * (spared != 0 ? splat(keep_scale) : Vec{});
  }
};

// Dot products with the source tokens, of which each member of a team has a part.
struct SplitDots {
  float* parts;  // [members, stride]
  int64_t stride;
  int members;

  SplitDots(const DecoderInputs& in, int members, Arena& arena)
      : stride(round_up(in.sources.total, 16)), members(members) {
    parts = arena.take<float>(members * stride);
  }

  // A vector of the sums from token `at` on, of which `count` are real.
  FASTRNN_INLINE Vec sums(int64_t at, int64_t count) const {
    Vec total = load(parts + at, count);
    for (int member = 1; member < members; ++member) {
      total += load(parts + member * stride + at, count);
    }
    return total;
  }
};

class DecoderMember : public TeamMember {
 protected:
  template <class Worker>
  DecoderMember(const TeamMember& place, const DecoderInputs& in, const Worker* workers,
                Arena& arena)
      : TeamMember(place),
        decoder_(in),
        weights_(in.weights_of(0)),
        cells_{units_.size(), hidden_},
        softmax_rows_(softmax_rows(in.longest_source)),
        attention_stride_(round_up(in.longest_source, kLanes)),
        attention_(arena.take<float>(softmax_rows_ * attention_stride_)),
        scores_(member_ ? workers[rank_ - 1].scores_ : SplitDots(in, plan_.members, arena)) {}

  // The same members of all teams share their panels.
  void load_weights(std::initializer_list<std::pair<StepWeight&, WeightSlice>> weights) {
    for (const auto& [weight, slice] : weights) weight.load(slice, team_, plan_.teams);
    global_barrier();
  }

  Range source(const Sequence& sequence) const {
    return {decoder_.sources.begin(sequence.index), decoder_.sources.begin(sequence.index + 1)};
  }

  // This member's units of a sentence's rows in a [source_rows, H] tensor.
  template <class T>
  Matrix<T> own_part(T* data, const Sequence& sequence) const {
    return {data + source(sequence).begin * hidden_ + units_.begin, hidden_};
  }

  // Publishes this member's part of a sentence's keys or values times `own`, its units of a vector.
  void publish(const SplitDots& dots, const float* data, const Sequence& sequence,
               const float* own) const {
    const Range tokens = source(sequence);
    inner(1, tokens.size(), units_.size(), {own}, own_part(data, sequence),
          {dots.parts + member_ * dots.stride + tokens.begin});
  }

  // Adds the sum of a sentence's keys or values, weighted by `factors`, to `own`.
  void add_mixture(const float* factors, const float* data, const Sequence& sequence,
                   float* own) const {
    mix(1, source(sequence).size(), units_.size(), {factors, 0, 1}, own_part(data, sequence), {own},
        true);
  }

  float* attention(int r) const { return attention_ + r * attention_stride_; }

  // Calls body(first, rows) for tiles of the running sequences, with the softmax of the scores of
  // sequence first + r in attention(r).
  template <class Body>
  void for_each_softmax(const Wave& wave, const Step& step, Body body) const {
    for (int64_t first = 0; first < step.running; first += softmax_rows_) {
      const int rows = std::min<int64_t>(softmax_rows_, step.running - first);
      Range tokens[kSoftmaxRows];
      for (int r = 0; r < rows; ++r) tokens[r] = source(wave[first + r]);
      softmax_tile(
          rows, [&](int r) { return tokens[r].size(); }, [&](int r) { return attention(r); },
          [&](int r, int64_t i) { return scores_.sums(tokens[r].begin + i, tokens[r].size() - i); },
          [&](int r, int64_t i, Vec weights) { store(attention(r) + i, weights); });
      body(first, rows);
    }
  }

  const DecoderInputs& decoder_;
  const Weights weights_;
  const Cells<LstmCell> cells_;
  const int softmax_rows_;
  const int64_t attention_stride_;
  float* const attention_;
  const SplitDots scores_;  // The team's.
};

}  // namespace fastrnn
