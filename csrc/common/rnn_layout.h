// One recurrent layer: D directions, B sequences, I inputs and H units. `Layer` in
// fastrnn/reference/rnn.py defines what the arguments mean. All tensors are contiguous.
#pragma once

#include "common/args.h"
#include "common/portable.h"

namespace fastrnn {

enum class CellKind { kLstm, kGru, kRnnTanh, kRnnRelu };

// The sizes, and the tensors that are not floating-point.
struct RnnLayout {
  const Args& args;
  int64_t batch = args["batch"];
  int64_t steps = args["steps"];            // No sequence is longer.
  int64_t rows = args["rows"];              // Of x and out, padding included.
  int64_t input_size = args["input_size"];  // 0 if x is preprojected, and so [rows, D, gates, H].
  int64_t hidden_size = args["hidden_size"];
  int directions = args["directions"];
  bool reverse = args["reverse"];
  int64_t cached_tokens = args["cached_tokens"];  // The cache is [D, cached_tokens, parts, H].

  const int64_t* lengths = args["lengths"];          // [B], or null.
  const int64_t* offsets = args["offsets"];          // [B + 1], or null.
  const int64_t* batch_sizes = args["batch_sizes"];  // [steps] on the host, or null.
  int64_t batch_stride = args["batch_stride"];       // In rows, when padded.
  int64_t time_stride = args["time_stride"];
  const bool* resets = args["resets"];  // [rows], or null.

  FASTRNN_INLINE bool is_reversed(int direction) const {
    return reverse && direction == directions - 1;
  }
};

}  // namespace fastrnn
