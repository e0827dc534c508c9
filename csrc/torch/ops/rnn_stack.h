// Inference through all the layers of a recurrent module, in one call.
#pragma once

#include <array>

#include "torch/ops/rnn.h"

namespace fastrnn::boundary {

// The leading arguments of such an op: see `STACK_ARGUMENTS` in fastrnn/ops/rnn/stack.py.
struct Stack {
  enum Slot {
    kX,
    kH0,
    kC0,
    kLengths,
    kOffsets,
    kBatchSizes,
    kResets,
    kSteps,
    kBatchFirst,
    kOneStep,
    kCell,
    kLayers,
    kDirections,
    kReverse,
    kCount,
  };

  // Checks and allocates the rest. `first` is the first layer's; the others differ in `inputs`.
  Stack(Call& call, const LayerSizes& first);

  // Calls body(layer, params) for each layer, with all that a forward pass takes but its weights.
  // Returns out, h_n and c_n, which is None for a cell without one.
  template <class Body>
  std::array<Tensor, 3> run(Body body) {
    for (int64_t layer = 0; layer < layers_; ++layer) {
      const Tensor input = tensors_.out;
      Params params = prepare(layer);
      body(layer, params);
      if (layer > 0 && !one_step_) call_.discard(input);
    }
    return {one_step_ ? nullptr : tensors_.out, hn_, cn_};
  }

  // What the layers after the first must have.
  LayerSizes upper() const;

 private:
  Params prepare(int64_t layer);

  Call& call_;
  const LayerSizes first_;
  const int64_t layers_;
  const bool one_step_;
  Rows rows_;
  Tensor h0_, c0_, hn_, cn_;
  LayerTensors tensors_;
};

}  // namespace fastrnn::boundary
