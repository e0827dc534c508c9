// One step of the attentional decoder for the hypotheses of a beam search, and their logits. Each
// slot with a token gets a row, which continues the row that its parent had in the last step:
//
//   h, c = cell(embedding[token] W_x^T + o W_o^T + h W_hh^T + b, c)    where W_ih = [W_x, W_o]
//   o = tanh(softmax(keys h) values + h W_c^T)                         logits = o W_v^T
//
// Rows with the same parent, or the same token, share that term of the cell's input. Threads own
// columns of the matmuls, so that each weight is read once however few the rows are, and they own
// sentences in the attention.
#include "cpu/attention/matmuls.h"
#include "cpu/attention/softmax.h"
#include "cpu/gemm/frozen_matmul.h"
#include "cpu/rnn/gate_terms.h"
#include "cpu/rnn/team.h"
#include "cpu/runtime/partition.h"

namespace fastrnn {
namespace {

struct StepParams {
  const Args& args;
  int threads = args["threads"];
  int64_t batch = args["batch"], width = args["width"], earlier_rows = args["earlier_rows"];
  int64_t words = args["words"], embed = args["embed"], hidden = args["hidden"];
  const int64_t *parents = args["parents"], *tokens = args["tokens"];  // [batch, width]
  const int64_t* earlier_offsets = args["earlier_offsets"];            // [batch + 1], of the rows.
  int64_t* offsets = args["offsets"];
  TokenRows sources{args["source_offsets"], nullptr, batch, 0, args["source_rows"]};
  const float *keys = args["keys"], *values = args["values"];  // [source_rows, H]
  const float* embedding = args["embedding"];                  // [words, E]
  Elements weight_ih = floats("weight_ih"), weight_hh = floats("weight_hh");
  Elements bias_ih = floats("bias_ih"), bias_hh = floats("bias_hh");  // [4H]
  Elements weight_combine = floats("weight_combine");                 // [H, H]
  Elements weight_vocab = floats("weight_vocab");                     // [words, H]
  const float* earlier = args["earlier"];  // [earlier_rows, 3H]: o, h and c.
  float* state = args["state"];
  float* logits = args["logits"];  // [rows, words]
  // A frozen model has W_x, W_o, W_hh and W_v here, and not above.
  const Value &packed = args["packed"], &formats = args["formats"];

  bool frozen = !packed.items.empty();
  int unit_group = frozen ? kStrip : kLanes;  // Threads own multiples of this many columns.

  Elements floats(std::string_view name) const { return {args[name], DType::kFloat32}; }
};

enum Weight { kEmbedded, kFed, kRecurrent, kVocabulary };
enum Part { kOutput, kHidden, kCell, kParts };

// The rows' indices, each value once: that of row r is values[places[r]].
struct Distinct {
  std::vector<int64_t> values, places;

  explicit Distinct(std::vector<int64_t> indices) : values(indices), places(std::move(indices)) {
    std::ranges::sort(values);
    values.erase(std::unique(values.begin(), values.end()), values.end());
    for (int64_t& place : places) place = std::ranges::lower_bound(values, place) - values.begin();
  }
};

class Step {
 public:
  Step(const StepParams& p, std::vector<int64_t> parents, std::vector<int64_t> tokens, int threads)
      : p_(p),
        rows_(tokens.size()),
        parents_(std::move(parents)),
        tokens_(std::move(tokens)),
        arena_([&](Arena& arena) {
          // Each range of units has room to be read in whole vectors, for each gate.
          const int64_t width = LstmCell::kGates * round_up(p.hidden, kStrip);
          from_parents_ = take_rows(arena, parents_.values.size(), width);
          from_tokens_ = take_rows(arena, tokens_.values.size(), width);
          bias_ = arena.take<float>(width);
          one_row_ = take_rows(arena, 2, p.hidden);
          frozen_.clear();
          for (int rank = 0; p.frozen && rank < threads; ++rank) {
            frozen_.emplace_back(arena, rows_, std::max(p.embed, p.hidden));
          }
        }) {}

  void advance_cells(Range units, int rank) const {
    const GateTerms terms{LstmCell::kGates, units, p_.frozen};
    const int64_t hidden = p_.hidden, first = LstmCell::kGates * units.begin;
    const auto earlier = [&](Part part) {
      return Matrix<const float>{p_.earlier + part * hidden, kParts * hidden,
                                 parents_.values.data()};
    };
    const Matrix<float> by_parent = from_parents_.from(0, first),
                        by_token = from_tokens_.from(0, first);
    const int64_t parents = parents_.values.size(), tokens = tokens_.values.size();
    const Matrix<const float> embedded{p_.embedding, p_.embed, tokens_.values.data()};
    terms.add_biases(p_.bias_ih, p_.bias_hh, hidden, bias_ + first);
    multiply(kEmbedded, terms, rank, tokens, embedded, by_token, {bias_ + first});
    multiply(kFed, terms, rank, parents, earlier(kOutput), by_parent, {});
    multiply(kRecurrent, terms, rank, parents, earlier(kHidden), by_parent, by_parent);

    const Cells<LstmCell> cells{units.size(), hidden};
    float *c = one_row_(0) + units.begin, *last = one_row_(1) + units.begin;
    for (int64_t row = 0; row < rows_; ++row) {
      const float *a = by_parent(parents_.places[row]), *b = by_token(tokens_.places[row]);
      const auto slots = [&](int64_t own) {
        return cells.slots_of([&](int gate) {
          return load(a + terms.column(gate, own)) + load(b + terms.column(gate, own));
        });
      };
      fill_vectors(c, earlier(kCell)(parents_.places[row]) + units.begin, cells.size);
      cells.advance(slots, c, last, nullptr);
      convert(c, cells.size, state(kCell)(row) + units.begin);
      float* h = state(kHidden)(row) + units.begin;
      for (int64_t own = 0; own < cells.size; own += kLanes) {
        store(h + own, cells.output(c, last, own), cells.size - own);
      }
    }
  }

  // These columns of o = h W_c^T.
  void combine(Range columns) const {
    multiply_by(WeightSlice::rows(p_.weight_combine, p_.hidden, p_.hidden, 1, 0, columns), false,
                rows_, state(kHidden), state(kOutput).from(0, columns.begin));
  }

  void write_logits(Range words, int rank) const {
    multiply(kVocabulary, {1, words, p_.frozen}, rank, rows_, state(kOutput),
             {p_.logits + words.begin, p_.words}, {});
  }

  // Adds the context to the outputs of these sentences, and squashes them.
  void attend(Range sentences) const {
    const int64_t hidden = p_.hidden, stride = round_up(p_.sources.longest(), kLanes);
    const Scratch<float> scores(kFewRows * stride);
    const auto weights = rows_of(scores.data(), stride);
    for (int64_t i = sentences.begin; i < sentences.end; ++i) {
      const int64_t at = p_.sources.begin(i) * hidden, length = p_.sources.length(i);
      for (int64_t first = p_.offsets[i]; first < p_.offsets[i + 1]; first += kFewRows) {
        const int rows = std::min(kFewRows, p_.offsets[i + 1] - first);
        const Matrix<float> outputs = state(kOutput, first);
        inner<float>(rows, length, hidden, state(kHidden, first), {p_.keys + at, hidden},
                     {scores.data(), stride});
        softmax_tile(
            rows, [&](int) { return length; }, weights,
            [&](int r, int64_t j) { return load(weights(r) + j, length - j); },
            [&](int r, int64_t j, Vec weight) { store(weights(r) + j, weight); });
        mix<float>(rows, length, hidden, {scores.data(), stride, 1}, {p_.values + at, hidden},
                   outputs, true);
        for (int r = 0; r < rows; ++r) {
          for (int64_t j = 0; j < hidden; j += kLanes) {
            store(outputs(r) + j, tanh(load(outputs(r) + j, hidden - j)), hidden - j);
          }
        }
      }
    }
  }

  Matrix<float> state(Part part, int64_t first_row = 0) const {
    return {p_.state + (first_row * kParts + part) * p_.hidden, kParts * p_.hidden};
  }

 private:
  // out = a W^T + addend, for the rows of W that give these terms.
  void multiply(Weight weight, const GateTerms& terms, int rank, int64_t rows,
                Matrix<const float> a, Matrix<float> out, AddendRows addend) const {
    const int64_t hidden = p_.hidden, depth = weight == kEmbedded ? p_.embed : hidden;
    if (p_.frozen) {
      const FrozenMatrix matrix{p_.packed.items[weight], p_.formats.items[weight], depth,
                                weight == kEmbedded};
      return frozen_[rank](matrix, terms.packed_columns(), rows, a, out, addend);
    }
    const Elements data[] = {p_.weight_ih, p_.weight_ih + p_.embed, p_.weight_hh, p_.weight_vocab};
    const int64_t stride = weight < kRecurrent ? p_.embed + hidden : hidden;
    multiply_by(WeightSlice::rows(data[weight], stride, depth, terms.gates, hidden, terms.units),
                false, rows, a, out, addend);
  }

  const StepParams& p_;
  const int64_t rows_;
  const Distinct parents_, tokens_;
  Matrix<float> from_parents_, from_tokens_;
  Matrix<float> one_row_;  // Its c and its output gate.
  float* bias_;
  mutable std::vector<FrozenMatmul> frozen_;  // One for each thread.
  Arena arena_;
};

// Returns the number of rows.
FASTRNN_KERNEL(decoder_step_forward) {
  const StepParams p{args};
  p.sources.require_valid();
  std::vector<int64_t> parents, tokens;
  p.offsets[0] = 0;
  for (int64_t i = 0; i < p.batch; ++i) {
    for (int64_t slot = i * p.width; slot < (i + 1) * p.width && p.tokens[slot] >= 0; ++slot) {
      const int64_t parent = p.earlier_offsets[i] + p.parents[slot];
      require_in_bounds(0 <= parent && parent < p.earlier_rows && p.tokens[slot] < p.words);
      parents.push_back(parent);
      tokens.push_back(p.tokens[slot]);
    }
    p.offsets[i + 1] = tokens.size();
  }
  const int64_t rows = tokens.size();
  if (rows == 0) return 0;

  const int threads = (rows + 4) * p.hidden * (p.words + 9 * p.hidden) < 1 << 19 ? 1 : p.threads;
  const Step step(p, std::move(parents), std::move(tokens), threads);
  const auto in_parallel = [&](auto body) {
    parallel(threads, [&](int rank, int ranks) {
      const FlushDenormals flushing;
      body(rank, ranks);
    });
  };
  in_parallel([&](int rank, int ranks) {
    const Range units = partition_vectors(p.hidden, rank, ranks, p.unit_group);
    if (units.size() > 0) step.advance_cells(units, rank);
  });
  in_parallel([&](int rank, int ranks) { step.combine(partition_vectors(p.hidden, rank, ranks)); });
  in_parallel([&](int rank, int ranks) {
    step.attend(
        partition_by_work(p.batch, [&](int64_t i) { return 8 * p.offsets[i] + i; }, rank, ranks));
  });
  prefer_huge_pages(p.logits, rows * p.words * sizeof(float));
  in_parallel([&](int rank, int ranks) {
    step.write_logits(partition_vectors(p.words, rank, ranks, p.unit_group), rank);
  });
  return rows;
}

}  // namespace
}  // namespace fastrnn
