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
FASTRNN_DEVICE float recurrent_weight(const Preparation& p, int row, int k) {
  // Backward, an M tile has a unit group's columns of W_o and then of W_hh.
  const int padded = p.k_tiles * kKTile;
  const bool fed = p.backward ? row % kMTile < kUnitGroup : k >= padded;
  const int unit = p.backward ? row / kMTile * kUnitGroup + row % kUnitGroup : k - fed * padded;
  const int64_t gate = weight_row(p.backward ? k : row, p.hidden, p.recurrent_slots);
  const int64_t end = (gate + 1) * (fed ? p.input_size : p.hidden);
  const float weight = entry(static_cast<const T*>(fed ? p.w_ih : p.w_hh), end - p.hidden + unit,
                             gate >= 0 && unit < p.hidden);
  // Forward, o travels without dropout's scale, so that it has the bound of h.
  return fed && !p.backward ? weight * p.keep_scale : weight;
}

template <class T>
FASTRNN_DEVICE float combine_weight(const Preparation& p, int row, int k) {
  const int64_t at = p.backward ? int64_t{k} * p.hidden + row : int64_t{row} * p.hidden + k;
  return entry(static_cast<const T*>(p.w_combine), at, row < p.hidden && k < p.hidden);
}

template <class At>
FASTRNN_DEVICE void pack(const Matmul& matmul, int m_tile, At at) {
  const int k_tiles = matmul.work.matrix.k_tiles, halves = matmul.work.halves;
  pack_m_tile<kWarps>(at, m_tile, k_tiles, halves,
                      matmul.panels + int64_t{m_tile} * k_tiles * panel_bytes(halves),
                      matmul.row_scales + m_tile * kMTile);
}

// A sentence whose offsets are bad gets no keys.
FASTRNN_DEVICE void locate_source(const Preparation& p, int64_t place) {
  const int64_t index = p.scratch.sequences[place].index;
  const int64_t begin = p.source_offsets[index], end = p.source_offsets[index + 1];
  const bool valid = offsets_are_valid(begin, end, index, p.batch, p.source_rows);
  assert_in_bounds(valid);
  p.sources[place] = valid ? Range{begin, end} : Range{};
}

// A block for each M tile of the two matrices, and then a thread for each sentence.
__global__ void __launch_bounds__(kThreads) decoder_prepare(const __grid_constant__ Preparation p) {
  const int m_tile = block_index(), later = m_tile - p.recurrent.work.matrix.m_tiles;
  if (const int64_t block = later - p.combine.work.matrix.m_tiles; block >= 0) {
    const int64_t place = block * kThreads + thread_index();
    if (place < p.batch) locate_source(p, place);
    return;
  }
  with_type(p.dtype, [&]<class T>(T) {
    if (later < 0) {
      pack(p.recurrent, m_tile, [&](int row, int k) { return recurrent_weight<T>(p, row, k); });
    } else {
      pack(p.combine, later, [&](int row, int k) { return combine_weight<T>(p, row, k); });
    }
  });
}

DecoderPass planned_pass(const Args& args) {
  DecoderPass p{{{args}, CellKind::kLstm, {}, {}}};
  p.matrix = {};  // The LSTM's preparation has no weights to pack.
  p.x_width -= p.hidden;
  if (p.backward) {
    p.grads = {.x = args["grad_x"], .h0 = args["grad_h0"], .c0 = args["grad_c0"]};
  } else {
    p.results = {.out = p.h};
  }
  p.take_common_scratch();
  Scratch& scratch = p.scratch;
  if (scratch.grad_w_ih) scratch.take(p.old_o, p.rows * p.hidden, p.dtype);
  const DeviceLimits limits = device_limits(Stream(args).device);
  const auto plan = [&](Matmul& matmul, Matrix matrix, int unit_group_rows) {
    matmul.work = {matrix, unit_group_rows, 1, p.halves, p.tiles, p.backward};
    matmul.shape = choose_arrangement(matmul.work, limits);
    scratch.take(matmul.panels, int64_t{matrix.m_tiles} * matrix.k_tiles * panel_bytes(p.halves));
    scratch.take(matmul.row_scales, matrix.m_tiles * kMTile);
  };
  // Forward fills whole K tiles of h and o, whose unused ends must be zeros.
  if (p.backward) {
    plan(p.recurrent, {p.unit_groups, p.unit_groups}, 2 * kUnitGroup);
  } else {
    plan(p.recurrent, {2 * kUnitGroupsPerKTile * p.k_tiles, 2 * p.k_tiles}, kSlots * kUnitGroup);
  }
  plan(p.combine, {kKTile / kMTile * p.k_tiles, p.k_tiles}, kUnitGroup);
  scratch.row_scales = (p.backward ? p.combine : p.recurrent).row_scales;  // The cells'.
  scratch.take(p.sources, p.batch);
  scratch.take(p.scores, (p.backward ? 2 : 1) * p.source_rows);
  scratch.take(p.context, p.backward ? 0 : p.batch * p.hidden);
  scratch.take(p.operands, (p.backward ? 1 : 2) * k_tile_bytes(p.halves) * p.tiles * p.run_k_tiles);
  return p;
}

void differentiate(const DecoderPass& p, const Stream& stream) {
  differentiate_matmuls(p, stream);
  if (p.old_o) {
    differentiate_weights(p, 0, 1, {p.old_o, p.hidden}, p.hidden, p.scratch.grad_w_ih + p.x_width,
                          p.input_size, stream);
  }
  collect_gradients(p, stream);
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
  const Stream stream(args, p.scratch.workspace);
  prepare(p, stream);
  const int m_tiles = p.recurrent.work.matrix.m_tiles + p.combine.work.matrix.m_tiles;
  const Grid grid{m_tiles + ceil_div(p.batch, kThreads), kThreads, kWarps * kMTile * sizeof(float)};
  launch(decoder_prepare, stream, grid, p);
  if (!p.backward) project_inputs(p, p.capacity, stream);
  recur(p, stream);
  if (p.backward) differentiate(p, stream);
  return 0;
}

}  // namespace
}  // namespace fastrnn::decoder
