// The forward pass on a module's own weights, which may change between calls.
#include "cpu/rnn/forward.h"

namespace fastrnn {
namespace {

// A row of gate terms holds the request's units of one gate after those of another.
class ModuleWeights {
 public:
  static constexpr int kUnitGroup = kLanes;

  ModuleWeights(const RnnInputs& in, const WeightRequest& request, Arena& arena)
      : in_(in),
        units_(request.units),
        outputs_(request.outputs),
        biases_(take_rows(arena, 2, columns())),
        recurrent_(in.bfloat16_dot, request.reused, in.output_size, columns(), arena),
        projection_(in.bfloat16_dot, request.reused && in.proj_size, in.hidden_size,
                    outputs_.size(), arena) {}

  void select(int direction) {
    const Weights weights = in_.weights_of(direction);
    const int gates = in_.shape.gates;
    const int64_t hidden = in_.hidden_size;
    const auto own_rows = [&](Elements weight, int64_t width) {
      return WeightSlice::rows(weight, width, width, gates, hidden, units_);
    };
    input_ = own_rows(weights.input, in_.input_size);
    recurrent_.load(own_rows(weights.recurrent, in_.output_size));
    if (in_.proj_size) {
      projection_.load(
          WeightSlice::rows(weights.projection, hidden, hidden, 1, in_.proj_size, outputs_));
    }
    if (in_.shape.keeps_terms_apart) {
      add_biases(weights.input_bias, nullptr, gates, hidden, units_, biases_(0));
      add_biases(weights.recurrent_bias, nullptr, gates, hidden, units_, biases_(1));
    } else {
      add_biases(weights.input_bias, weights.recurrent_bias, gates, hidden, units_, biases_(0));
    }
  }

  int64_t columns() const { return in_.shape.gates * units_.size(); }
  int64_t column(int gate, int64_t own) const { return gate * units_.size() + own; }
  const float* recurrent_bias() const { return biases_(1); }

  bool stays_in_cache() const {
    constexpr int64_t kCachedWeights = 1 << 19;
    return recurrent_.is_packed() && columns() * in_.output_size <= kCachedWeights;
  }

  void multiply_input(int64_t rows, Elements x, const int64_t* picks, Matrix<float> z) const {
    multiply_by(input_, in_.bfloat16_dot, rows, x, picks, z, {biases_(0)});
  }

  void multiply_recurrent(int64_t rows, Matrix<const float> h, Matrix<float> z, AddendRows addend) {
    recurrent_.multiply(rows, h, z, addend);
  }

  void project(int64_t rows, Matrix<const float> m, Matrix<float> h) {
    projection_.multiply(rows, m, h);
  }

 private:
  const RnnInputs& in_;
  const Range units_, outputs_;
  const Matrix<float> biases_;  // What the input matmul adds, and the recurrent one.
  WeightSlice input_;
  StepWeight recurrent_, projection_;
};

// Zeroes what the steps will not write. When the caller could only bound the token count, the cache
// has rows to spare, and a projected h may not fill its parts.
void clear_unused_cache(const ForwardParams& p, int64_t tokens) {
  const int64_t used = p.shape.cached_parts * p.hidden_size + p.proj_size;
  for (int direction = 0; direction < p.directions; ++direction) {
    const auto rows =
        rows_of(p.cache + direction * p.cached_tokens * p.cache_stride, p.cache_stride);
    std::fill(rows(tokens), rows(p.cached_tokens), 0.0f);
    for (int64_t i = 0; used < p.cache_stride && i < tokens; ++i) {
      std::fill(rows(i) + used, rows(i + 1), 0.0f);
    }
  }
}

FASTRNN_KERNEL(rnn_forward) {
  const ForwardParams p{{{args}}};
  const Sequences sequences(p, p.cache);
  prefer_huge_pages(p.out.as<char>(), p.out.bytes(p.rows * p.directions * p.output_size));
  if (p.cache) {
    prefer_huge_pages(p.cache, p.directions * p.cached_tokens * p.cache_stride * sizeof(float));
    clear_unused_cache(p, sequences.tokens());
  }
  run_teams<Forward<ModuleWeights>>(p, sequences, false, p.threads);
  return 0;
}

}  // namespace
}  // namespace fastrnn
