// The arguments that both passes of a recurrent layer read. With G gates, h is S wide: P if the
// layer is projected, and H otherwise.
#pragma once

#include "cpu/gemm/bfloat16_dot.h"
#include "cpu/rnn/cells.h"
#include "cpu/rnn/plan.h"
#include "cpu/rnn/sequences.h"

namespace fastrnn {

// One direction's weights, or their gradients. Any may be null.
struct Weights {
  Elements input, recurrent;            // [G * H, I] and [G * H, S]
  Elements input_bias, recurrent_bias;  // [G * H]
  Elements projection;                  // [P, H]

  static Weights of(const Value& list, int direction, int directions, bool projected = false,
                    DType dtype = DType::kFloat32) {
    const size_t count = list.items.size() >> (directions - 1), unprojected = count - projected;
    const auto item = [&](size_t i, bool present) {
      return present ? Elements(list.items[direction * count + i], dtype) : nullptr;
    };
    return {item(0, unprojected > 0), item(1, unprojected > 1), item(2, unprojected > 2),
            item(3, unprojected > 3), item(unprojected, projected)};
  }
};

// The cache, and the gradients that a kernel writes, are float32.
struct RnnInputs : RnnLayout {
  DType dtype = args["dtype"];
  CellKind cell = args["cell"];
  int64_t proj_size = args["proj_size"];  // P, or 0.
  bool bfloat16_dot = uses_bfloat16_dot(args["dtype"]);
  int threads = args["threads"];
  Elements x = typed("x");                    // [rows, I]
  Elements h0 = typed("h0");                  // [D, B, S], or null.
  Elements c0 = typed("c0");                  // [D, B, H], or null.
  Elements state_mask = typed("state_mask");  // [D, B, S], or null.
  Elements peepholes = typed("peepholes");    // [D, 3, H], or null.
  const Value& weights = args["weights"];
  float* cache = args["cache"];  // [D, cached_tokens, cache_stride], or null.

  CellShape shape = CellShape::of(cell);
  int64_t output_size = proj_size ? proj_size : hidden_size;  // S
  // A projected layer caches h behind the cell's parts.
  int64_t cache_stride =
      shape.cached_parts * hidden_size + (proj_size ? round_up(proj_size, hidden_size) : 0);

  FASTRNN_INLINE Elements typed(std::string_view name) const { return {args[name], dtype}; }

  Weights weights_of(int direction) const {
    return Weights::of(weights, direction, directions, proj_size, dtype);
  }

  // The first value of the state that the cell carries: [D, B, H], or null.
  Elements first_state() const { return shape.has_cell_state ? c0 : h0; }

  RnnWork work(const Sequences& sequences, bool backward) const {
    return {batch,
            sequences.tokens(),
            sequences.longest(),
            input_size,
            hidden_size,
            directions,
            backward,
            shape.gates,
            shape.gates * output_size + proj_size,
            proj_size ? 2 : 1};
  }
};

}  // namespace fastrnn
