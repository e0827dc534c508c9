// Finishes the gradients of a layer's parameters. One launch sums those of the biases and peepholes
// over runs of tokens. Another adds up all partial sums in a fixed order, and puts their rows back
// in PyTorch's order: by gate, then by unit.
#include "cuda/rnn/pass.cuh"

namespace fastrnn::lstm {
namespace {

constexpr int kThreads = 256;

// A thread takes one unit over one run.
__global__ void __launch_bounds__(kThreads) lstm_sum_units(const __grid_constant__ Pass p) {
  const int64_t index = int64_t{block_index()} * kThreads + thread_index();
  const int run = index / p.width, column = index % p.width;
  if (run >= p.token_runs()) return;
  const int count = p.compact ? *p.token_count() : p.capacity;
  const int runs = Pass::runs_for(count);
  const Range tokens = run < runs ? partition(count, run, runs) : Range{};
  UnitSums sums{};
  with_type(p.dtype, [&]<class T>(T) {
    const auto* grad_gates = static_cast<const Packet<T, kGates>*>(p.scratch.grad_gates);
#pragma unroll 8
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const Packet<T, kGates> dz = grad_gates[token * p.width + column];
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) sums.items[gate] += widen(dz.items[gate]);
    }
    if (!p.peepholes) return;
#pragma unroll 4
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t at = token * p.width + column;
      const Packet<T, kGates> dz = grad_gates[at];
      sums.items[kGates] += widen(dz.items[0]) * p.old_c[at];
      sums.items[kGates + 1] += widen(dz.items[1]) * p.old_c[at];
      sums.items[kGates + 2] += widen(dz.items[3]) * next_cell(as_gates(p.gates[at]), p.old_c[at]);
    }
  });
  p.scratch.unit_sums[index] = sums;
}

// out[gate, unit, column] is the sum of in[part, unit, gate, column] over the parts.
struct Gradient {
  void* out;
  const float* in;
  int64_t parts, part_stride, unit_stride, columns;
  int gates, blocks;
};

struct Collection {
  DType dtype;
  int hidden;
  Gradient gradients[10];  // For each direction two weights, two biases and the peepholes.
};

__global__ void __launch_bounds__(kThreads) lstm_collect(const __grid_constant__ Collection p) {
  int which = 0, block = block_index();
  while (block >= p.gradients[which].blocks) block -= p.gradients[which++].blocks;
  const Gradient& g = p.gradients[which];
  const int64_t at = int64_t{block} * kThreads + thread_index(), row = at / g.columns;
  if (row >= g.gates * p.hidden) return;
  const int gate = int(row) / p.hidden, unit = int(row) % p.hidden;
  const float* in = g.in + unit * g.unit_stride + gate * g.columns + (at - row * g.columns);
  float total = 0;
#pragma unroll 8
  for (int64_t part = 0; part < g.parts; ++part) total += in[part * g.part_stride];
  store(g.out, at, p.dtype, total);
}

}  // namespace

void collect_gradients(const Pass& pass, void* grad_peepholes, const Stream& stream) {
  const Args& args = pass.args;
  Collection collection{pass.dtype, pass.hidden};
  int count = 0;
  int64_t blocks = 0;
  // `in` is [parts, D, H, unit_stride], from `first` on.
  const auto add = [&](void* out, int direction, int gates, int64_t columns, const float* in,
                       int64_t parts, int64_t unit_stride, int first = 0) {
    if (!out) return;
    const int needed = ceil_div(gates * columns * pass.hidden, kThreads);
    collection.gradients[count++] = {
        out,         in + direction * pass.hidden * unit_stride + first,
        parts,       pass.width * unit_stride,
        unit_stride, columns,
        gates,       needed};
    blocks += needed;
  };

  const std::vector<Value>& outs = args["grad_weights"].items;
  const int each = outs.size() / pass.directions;
  bool needs_unit_sums = false;
  const auto add_unit_sums = [&](void* out, int direction, int gates, int first) {
    add(out, direction, gates, 1, pass.scratch.unit_sums->items, pass.token_runs(),
        sizeof(UnitSums) / sizeof(float), first);
    needs_unit_sums |= out != nullptr;
  };
  for (int d = 0; d < pass.directions; ++d) {
    add(outs[d * each], d, kGates, pass.input_size, pass.scratch.grad_w_ih, 1,
        kGates * pass.input_size);
    add(outs[d * each + 1], d, kGates, pass.hidden, pass.scratch.grad_w_hh, 1,
        kGates * pass.hidden);
    for (int bias = 2; bias < each; ++bias) add_unit_sums(outs[d * each + bias], d, kGates, 0);
    if (grad_peepholes) {
      add_unit_sums(advanced(grad_peepholes, d * 3 * pass.hidden, pass.dtype), d, 3, kGates);
    }
  }
  if (needs_unit_sums) {
    const Grid grid{ceil_div(int64_t{pass.token_runs()} * pass.width, kThreads), kThreads};
    launch(lstm_sum_units, stream, grid, pass);
  }
  launch(lstm_collect, stream, {blocks, kThreads}, collection);
}

}  // namespace fastrnn::lstm
