// The forward pass on weights that `fastrnn.freeze` packed.
#include "cpu/gemm/frozen_matmul.h"
#include "cpu/rnn/forward.h"
#include "cpu/rnn/gate_terms.h"

namespace fastrnn {
namespace {

// `weights` has only the packed matrices.
struct FrozenParams : ForwardParams {
  const Value& formats = args["formats"];  // Of each.
  const Value& biases = args["biases"];    // Each direction's two, or none.
  bool raw_input = args["raw_input"];      // Whether x is the user's, and not a layer's output.

  // W_ih, W_hh or W_hr, which are 0, 1 and 2.
  FrozenMatrix matrix(int direction, int which) const {
    const int at = direction * (proj_size ? 3 : 2) + which;
    const int64_t depths[] = {input_size, output_size, hidden_size};
    return {weights.items[at], formats.items[at], depths[which], which == 0 && raw_input};
  }

  Elements bias(int direction, int which) const {
    return biases.items.empty() ? nullptr : Elements(biases.items[2 * direction + which], dtype);
  }

  RnnWork work(const Sequences& sequences, bool backward) const {
    RnnWork work = RnnInputs::work(sequences, backward);
    work.frozen_entries = entries_per_word(matrix(0, 1).format);
    return work;
  }
};

class FrozenWeights {
 public:
  static constexpr int kUnitGroup = kStrip;

  FrozenWeights(const FrozenParams& p, const WeightRequest& request, Arena& arena)
      : p_(p),
        units_(request.units),
        outputs_(request.outputs),
        gates_(p.shape.gates),
        columns_(terms().packed_columns()),
        biases_(take_rows(arena, 2, columns())),
        matmul_(arena, request.most_rows, std::max({p.input_size, p.hidden_size, p.proj_size})) {}

  void select(int direction) {
    input_ = p_.matrix(direction, 0);
    recurrent_ = p_.matrix(direction, 1);
    if (p_.proj_size) projection_ = p_.matrix(direction, 2);
    const Elements input_bias = p_.bias(direction, 0), recurrent_bias = p_.bias(direction, 1);
    const bool apart = p_.shape.keeps_terms_apart;
    terms().add_biases(input_bias, apart ? nullptr : recurrent_bias, p_.hidden_size, biases_(0));
    if (apart) terms().add_biases(recurrent_bias, nullptr, p_.hidden_size, biases_(1));
  }

  int64_t columns() const { return columns_.size(); }
  int64_t column(int gate, int64_t own) const { return terms().column(gate, own); }
  const float* recurrent_bias() const { return biases_(1); }

  bool stays_in_cache() const {
    constexpr int64_t kCachedWords = 1 << 19;
    return columns() * weight_lines(recurrent_.format, recurrent_.depth) <= kCachedWords;
  }

  void multiply_input(int64_t rows, Elements x, const int64_t* picks, Matrix<float> z) {
    const auto row = [&](int64_t i) { return x + picks[i] * input_.depth; };
    matmul_(input_, columns_, rows, row, z, rows_of(biases_(0), 0));
  }

  void multiply_recurrent(int64_t rows, Matrix<const float> h, Matrix<float> z, AddendRows addend) {
    matmul_(recurrent_, columns_, rows, h, z, addend, descending_ = !descending_);
  }

  void project(int64_t rows, Matrix<const float> m, Matrix<float> h) {
    matmul_(projection_, outputs_, rows, m, h, no_addend, descending_);
  }

 private:
  GateTerms terms() const { return {gates_, units_, true}; }

  const FrozenParams& p_;
  const Range units_, outputs_;
  const int gates_;
  const Range columns_;
  const Matrix<float> biases_;  // What the input matmul adds, and the recurrent one.
  FrozenMatmul matmul_;
  FrozenMatrix input_, recurrent_, projection_;
  bool descending_ = false;
};

FASTRNN_KERNEL(frozen_rnn_forward) {
  const FrozenParams p{{{{args}}}};
  const Sequences sequences(p, false);
  prefer_huge_pages(p.out.as<char>(), p.out.bytes(p.rows * p.directions * p.output_size));
  run_teams<Forward<FrozenWeights>>(p, sequences, false, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
