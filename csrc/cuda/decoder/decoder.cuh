// What the kernels of one pass of the attentional decoder share. A step is three launches:
//
//   forward:   cell      h, c = cell(gates + [W_hh, W_o] [h; o], c)    where W_ih = [W_x, W_o]
//              attend    context = softmax(keys h) values
//              combine   y = tanh(context + W_c h),  o = dropout(y)
//
//   backward:  feed      [do, dh] = [W_o, W_hh]^T dz of the next step; du, at the tanh, from do
//              attend    dh += keys^T (the gradient of the scores)
//              cell      dh += W_c^T du; dz
//
// The matmuls, the cells and the tables of rows are the LSTM's: see rnn/tiles.h for the terms.
#pragma once

#include "cuda/rnn/pass.cuh"

namespace fastrnn::decoder {

using namespace rnn;

// A matrix of weights as operands, and how its launch is laid out.
struct Matmul {
  StepWork work;
  Arrangement shape;
  char* panels;
  float* row_scales;
};

// The LSTM's `input_size` is E + H. Tensors of type void have the element type `dtype`.
struct DecoderPass : Pass {
  const void* keys = args["keys"];  // [source_rows, H]
  const void* values = args["values"];
  const int64_t* source_offsets = args["source_offsets"];  // [B + 1]
  int64_t source_rows = args["source_rows"];
  const uint8_t* keep = args["keep"];  // [rows, H], or null.
  float keep_scale = keep ? float(args["keep_scale"]) : 1;

  void* h = args["h"];                                     // [rows, H]. Both passes write it.
  void* out = args[backward ? "grad_out" : "out"];         // [rows, H]: o, or its gradient.
  float* y = cache ? old_state + rows * hidden : nullptr;  // [rows, H], or null for inference.
  void* grad_u = args["grad_u"];                           // [rows, H]
  void* old_o = nullptr;  // [rows, H], or null: the o that each step starts from, backward.

  int unit_groups = ceil_div(hidden, kUnitGroup), k_tiles = ceil_div(hidden, kKTile);
  Matmul recurrent{}, combine{};  // [W_hh, W_o] and W_c; transposed backward.

  Range* sources = nullptr;  // [B]: the checked source rows of `scratch.sequences`.
  float* scores = nullptr;   // [source_rows]. Backward, the gradients of their softmax follow.
  float* context = nullptr;  // [B, H], forward.

  // Operands. Forward, [2, tiles] runs of the K tiles of h and then of o, for even and odd steps.
  // Backward, [tiles] runs of the K tiles of dz and then of du.
  char* operands = nullptr;
  int run_k_tiles = backward ? unit_groups + k_tiles : 2 * k_tiles;

  int step = 0;

  // The K tiles that a tile writes at step `at`.
  template <int kHalves>
  FASTRNN_DEVICE KTile<kHalves>* k_tiles_of(int at, int tile) const {
    const int64_t run = (backward ? 0 : at & 1) * int64_t{tiles} + tile;
    return reinterpret_cast<KTile<kHalves>*>(operands) + run * run_k_tiles;
  }
};

// attend.cu
void attend(const DecoderPass& pass, const Stream& stream);

// steps.cu
void recur(DecoderPass pass, const Stream& stream);

}  // namespace fastrnn::decoder
