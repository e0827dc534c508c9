// One recurrent layer, as the ops that run it share it. `Layer` in fastrnn/reference/rnn.py defines
// what the fields mean.
#pragma once

#include "common/rnn_layout.h"
#include "torch/call.h"

namespace fastrnn::boundary {

constexpr int64_t gate_count(CellKind cell) {
  return cell == CellKind::kLstm ? 4 : cell == CellKind::kGru ? 3 : 1;
}

// Where the sequences lie in the rows of a layer's input and output.
struct Rows {
  Tensor lengths, offsets, batch_sizes, resets;
  int64_t batch;
  std::optional<int64_t> steps;
  bool batch_first;
  int64_t count = 0;  // Padding included.

  bool padded() const { return !offsets && !batch_sizes; }

  // Checks these fields against the leading sizes of the input, and makes them what the kernels
  // take. Padded input may leave out an axis whose size is 1.
  void settle(Call& call, Sizes leading);
  void describe(Params& params) const;
};

// The sizes that a layer's weights give.
struct LayerSizes {
  CellKind cell;
  int64_t directions;
  int64_t inputs;  // 0 if the input is already projected.
  int64_t hidden;
  int64_t projected = 0;  // The width of h with a projection, or 0.

  // Checks the weights of all directions.
  static LayerSizes of(const Call& call, CellKind cell, Arguments weights, int64_t directions);

  bool operator==(const LayerSizes&) const = default;

  bool has_cell_state() const { return cell == CellKind::kLstm; }
  int64_t h_width() const { return projected ? projected : hidden; }
  int64_t x_width() const { return inputs ? inputs : directions * gate_count(cell) * hidden; }
  int64_t cached_parts() const;
  bool has_kernel(const Call& call) const {
    return !call.on_gpu() || (gate_count(cell) > 1 && !projected);
  }
  void describe(Params& params) const;
};

// What a forward pass reads and writes, all contiguous. Any but x, out and hn may be null.
struct LayerTensors {
  Tensor x, h0, c0, peepholes, state_mask;
  Tensor out, cells, hn, cn, cache;

  void describe(Params& params) const;
};

// Runs a pass of the recurrent layer or the decoder. False if a GPU had no sequences to run.
bool run_pass(Call& call, std::string_view cpu_kernel, Params& params, bool backward, bool decoder);

// Room for the gradient of each leaf that `needs` marks, and None for the others.
std::span<Argument> allocate_gradients(Call& call, Arguments leaves, Arguments needs);
// Gives those gradients, in the call's dtype.
void give_gradients(Call& call, std::span<Argument> grads);

// On CPU, the decoder's tensors and the gradients that a recurrent layer writes are float32.
inline Scalar kernel_dtype(const Call& call) {
  return call.on_gpu() ? call.dtype() : Scalar::kFloat32;
}

}  // namespace fastrnn::boundary
