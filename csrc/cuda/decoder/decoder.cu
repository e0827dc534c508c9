// The attentional decoder's entry point, and what it prepares beyond an LSTM layer.
#include "cuda/decoder/decoder.cuh"
#include "cuda/rnn/operands.cuh"

namespace fastrnn::decoder {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

struct Preparation : DecoderPass {
  const void* w_ih = args["weights"].items[0];
  const void* w_hh = args["weights"].items[1];
  const void* w_combine = args["weight_combine"];
};

template <class T>
FASTRNN_DEVICE float recurrent_weight(const Preparation& p, int row, int depth) {
  // Backward, a strip has an octet's columns of W_o and then of W_hh.
  const int padded = p.chunks * kChunkDepth;
  const bool fed = p.backward ? row % kStripRows < kOctet : depth >= padded;
  const int unit = p.backward ? row / kStripRows * kOctet + row % kOctet : depth - fed * padded;
  const int64_t gate = gate_row(p.backward ? depth : row, p.hidden);
  const int64_t end = (gate + 1) * (fed ? p.input_size : p.hidden);
  const float weight = entry(static_cast<const T*>(fed ? p.w_ih : p.w_hh), end - p.hidden + unit,
                             gate >= 0 && unit < p.hidden);
  // Forward, o travels without dropout's scale, so that it has the bound of h.
  return fed && !p.backward ? weight * p.keep_scale : weight;
}

template <class T>
FASTRNN_DEVICE float combine_weight(const Preparation& p, int row, int depth) {
  const int64_t at = p.backward ? int64_t{depth} * p.hidden + row : int64_t{row} * p.hidden + depth;
  return entry(static_cast<const T*>(p.w_combine), at, row < p.hidden && depth < p.hidden);
}

template <class At>
FASTRNN_DEVICE void pack(const Product& product, int strip, At at) {
  const int chunks = product.work.matrix.chunks, planes = product.work.planes;
  pack_strip<kWarps>(at, strip, chunks, planes,
                     product.panels + int64_t{strip} * chunks * panel_bytes(planes),
                     product.row_scales + strip * kStripRows);
}

// A sentence whose offsets are bad gets no keys.
FASTRNN_DEVICE void locate_source(const Preparation& p, int64_t slot) {
  const int64_t index = p.scratch.sequences[slot].index;
  const int64_t begin = p.source_offsets[index], end = p.source_offsets[index + 1];
  const bool sound = offsets_are_sound(begin, end, index, p.batch, p.source_rows);
  assert_in_bounds(sound);
  p.sources[slot] = sound ? Range{begin, end} : Range{};
}

// A block for each strip of the two matrices, and then a thread for each sentence.
__global__ void __launch_bounds__(kThreads) decoder_prepare(const __grid_constant__ Preparation p) {
  const int strip = block_index(), later = strip - p.recurrent.work.matrix.strips;
  if (const int64_t block = later - p.combine.work.matrix.strips; block >= 0) {
    const int64_t slot = block * kThreads + thread_index();
    if (slot < p.batch) locate_source(p, slot);
    return;
  }
  with_type(p.dtype, [&]<class T>(T) {
    if (later < 0) {
      pack(p.recurrent, strip, [&](int row, int k) { return recurrent_weight<T>(p, row, k); });
    } else {
      pack(p.combine, later, [&](int row, int k) { return combine_weight<T>(p, row, k); });
    }
  });
}

DecoderPass planned_pass(const Args& args) {
  DecoderPass p{{{args}}};
  p.matrix = {};  // The LSTM's preparation has no weights to pack.
  p.x_width -= p.hidden;
  if (!p.backward) p.each_h = p.h;
  p.take_common_scratch();
  Scratch& scratch = p.scratch;
  if (scratch.grad_w_ih) scratch.take(p.old_o, p.rows * p.hidden, p.dtype);
  const DeviceLimits limits = device_limits(Stream(args).device);
  const auto plan = [&](Product& product, Matrix matrix, int octet_rows) {
    product.work = {matrix, octet_rows, 1, p.planes, p.tiles, p.backward};
    product.shape = choose_arrangement(product.work, limits);
    scratch.take(product.panels, int64_t{matrix.strips} * matrix.chunks * panel_bytes(p.planes));
    scratch.take(product.row_scales, matrix.strips * kStripRows);
  };
  // Forward, whole chunks of octets run, so that the unused ends of h and o are written as zeros.
  if (p.backward) {
    plan(p.recurrent, {p.octets, p.octets}, 2 * kOctet);
  } else {
    plan(p.recurrent, {2 * kOctetsPerChunk * p.chunks, 2 * p.chunks}, kGates * kOctet);
  }
  plan(p.combine, {kChunkDepth / kStripRows * p.chunks, p.chunks}, kOctet);
  scratch.row_scales = (p.backward ? p.combine : p.recurrent).row_scales;  // The cells'.
  scratch.take(p.sources, p.batch);
  scratch.take(p.scores, (p.backward ? 2 : 1) * p.source_rows);
  scratch.take(p.context, p.backward ? 0 : p.batch * p.hidden);
  scratch.take(p.operands, (p.backward ? 1 : 2) * chunk_bytes(p.planes) * p.tiles * p.tile_chunks);
  return p;
}

void differentiate(const DecoderPass& p, const Stream& stream) {
  differentiate_matmuls(p, stream);
  if (p.old_o) {
    differentiate_weights(p, 0, 1, {p.old_o, p.hidden}, p.hidden, p.scratch.grad_w_ih + p.x_width,
                          p.input_size, stream);
  }
  collect_gradients(p, nullptr, stream);
  if (void* grad_combine = p.args["grad_combine"]) {
    gemm(stream, {p.hidden,
                  p.hidden,
                  p.rows,
                  {p.grad_u, p.hidden, true},
                  {p.h, p.hidden},
                  p.dtype,
                  p.tf32,
                  grad_combine,
                  p.hidden,
                  p.dtype});
  }
}

// Without `scratch` it runs nothing, and returns the bytes that it needs.
FASTRNN_KERNEL(attention_decoder) {
  const Preparation p{planned_pass(args)};
  if (!p.scratch.base) return p.scratch.bytes;
  const Stream stream(args);
  prepare(p, stream);
  const int strips = p.recurrent.work.matrix.strips + p.combine.work.matrix.strips;
  const Grid grid{strips + ceil_div(p.batch, kThreads), kThreads,
                  kWarps * kStripRows * sizeof(float)};
  launch(decoder_prepare, stream, grid, p);
  if (!p.backward) project_inputs(p, p.capacity, stream);
  recur(p, stream);
  if (p.backward) differentiate(p, stream);
  return 0;
}

}  // namespace
}  // namespace fastrnn::decoder
