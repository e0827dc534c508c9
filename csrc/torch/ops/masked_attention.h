// Attention's arguments, which the decoder's backward pass on a GPU has too.
#pragma once

#include "torch/call.h"

namespace fastrnn::boundary {

struct Attention {
  Tensor query, key, value;  // A null value is the key.
  Tensor query_offsets, key_offsets, lengths, padding_mask;
  double scale;

  void check(Call& call) const;
  int64_t value_width() const { return (value ? value : key).size(-1); }
  // What the kernels of both passes take. `weights` is the weights or their gradient, or null.
  Params params(Call& call, Tensor weights) const;
};

}  // namespace fastrnn::boundary
