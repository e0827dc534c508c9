// The gradients of a recurrent layer's parameters. Each group of sequences sums its own, a chunk at
// a time, and the groups are added at the end, in order.
#pragma once

#include <array>

#include "cpu/rnn/inputs.h"
#include "cpu/rnn/matmuls.h"

namespace fastrnn {

inline void add_into(float* to, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store(to + i, load(to + i, count - i) + load(from + i, count - i), count - i);
  }
}

enum Parameter {
  kInputWeight,
  kRecurrentWeight,
  kInputBias,
  kRecurrentBias,
  kProjection,
  kPeepholes,
  kParameters
};

// Of one direction, from one group. Those that are not wanted are null.
using Sums = std::array<float*, kParameters>;

class GradientSums {
 public:
  GradientSums(const RnnInputs& in, const Value& grad_weights, float* grad_peepholes, int groups,
               Arena& arena)
      : in_(in),
        grad_weights_(grad_weights),
        grad_peepholes_(grad_peepholes),
        groups_(groups),
        spare_(groups > 1 ? arena.take<float>((groups - 1) * in.directions * offset_of(kParameters))
                          : nullptr) {}

  // Group 0 sums straight into the results.
  Sums of(int direction, int group) const {
    const Weights grads = Weights::of(grad_weights_, direction, in_.directions, in_.proj_size);
    Sums sums{grads.input.as<float>(),
              grads.recurrent.as<float>(),
              grads.input_bias.as<float>(),
              grads.recurrent_bias.as<float>(),
              grads.projection.as<float>(),
              grad_peepholes_ ? grad_peepholes_ + direction * size_of(kPeepholes) : nullptr};
    if (group == 0) return sums;
    float* spare = spare_ + ((group - 1) * in_.directions + direction) * offset_of(kParameters);
    for (int parameter = 0; parameter < kParameters; ++parameter) {
      if (sums[parameter]) sums[parameter] = spare + offset_of(parameter);
    }
    return sums;
  }

  // Adds the other groups' sums to the results, for one of `parts` of each.
  void add_groups(int part, int parts) const {
    for (int direction = 0; direction < in_.directions; ++direction) {
      const Sums total = of(direction, 0);
      for (int group = 1; group < groups_; ++group) {
        const Sums terms = of(direction, group);
        for (int parameter = 0; parameter < kParameters; ++parameter) {
          if (!total[parameter]) continue;
          const Range own = partition(size_of(parameter), part, parts);
          add_into(total[parameter] + own.begin, terms[parameter] + own.begin, own.size());
        }
      }
    }
  }

 private:
  int64_t size_of(int parameter) const {
    const int64_t gates = in_.shape.gates;
    const int64_t per_unit[] = {
        gates * in_.input_size, gates * in_.output_size, gates, gates, in_.proj_size, 3};
    return per_unit[parameter] * in_.hidden_size;
  }

  int64_t offset_of(int parameter) const {
    int64_t offset = 0;
    for (int earlier = 0; earlier < parameter; ++earlier) offset += round_up(size_of(earlier), 16);
    return offset;
  }

  const RnnInputs& in_;
  const Value& grad_weights_;
  float* const grad_peepholes_;
  const int groups_;
  float* const spare_;  // Of every group but the first.
};

// A member's part of dW = dz^T b, for the `units` of each gate of dz and a b that is `width` wide.
struct WeightGradient {
  int gates;
  int64_t hidden;
  Range units;
  Matrix<const float> dz;
  Matrix<float> pairs;  // For the bfloat16 dot, [tokens / 2, gates * units]; else null.

  // Must follow any change of dz.
  void prepare(int64_t tokens) const;

  // Adds the first tokens' terms to `sum`, or writes them there if `fresh`. b has the rows `picks`,
  // if given. Does nothing if `sum` is null.
  void add(float* sum, bool fresh, int64_t tokens, int64_t width, Elements b, int64_t b_stride,
           const int64_t* picks = nullptr) const;
};

}  // namespace fastrnn
