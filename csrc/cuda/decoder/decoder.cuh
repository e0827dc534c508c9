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
// The products, the cells and the tables of rows are the LSTM's: see lstm_tiles.h for the terms.
#pragma once

#include "cuda/rnn/pass.cuh"

namespace fastrnn::decoder {

using namespace lstm;

// A matrix of weights as operands, and how its launch is laid out.
struct Product {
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

  void* h = args["h"];                                 // [rows, H]. Both passes write it.
  void* out = args[backward ? "grad_out" : "out"];     // [rows, H]: o, or its gradient.
  float* y = cache ? old_c + rows * hidden : nullptr;  // [rows, H], or null for inference.
  void* grad_u = args["grad_u"];                       // [rows, H]
  void* old_o = nullptr;  // [rows, H], or null: the o that each step starts from, backward.

  int octets = ceil_div(hidden, kOctet), chunks = ceil_div(hidden, kChunkDepth);
  Product recurrent{}, combine{};  // [W_hh, W_o] and W_c; transposed backward.

  Range* sources = nullptr;  // [B]: the checked source rows of `scratch.sequences`.
  float* scores = nullptr;   // [source_rows]. Backward, the gradients of their softmax follow.
  float* context = nullptr;  // [B, H], forward.

  // Operands. Forward, [2, tiles] runs of the chunks of h and then of o, for even and odd steps.
  // Backward, [tiles] runs of the chunks of dz and then of du.
  char* operands = nullptr;
  int tile_chunks = backward ? octets + chunks : 2 * chunks;

  int step = 0;

  // The chunks that a tile writes at step `at`.
  template <int kPlanes>
  FASTRNN_DEVICE Chunk<kPlanes>* chunks_of(int at, int tile) const {
    const int64_t run = (backward ? 0 : at & 1) * int64_t{tiles} + tile;
    return reinterpret_cast<Chunk<kPlanes>*>(operands) + run * tile_chunks;
  }
};

// attention_decoder_attend.cu
void attend(const DecoderPass& pass, const Stream& stream);

// attention_decoder_steps.cu
void recur(DecoderPass pass, const Stream& stream);

}  // namespace fastrnn::decoder
