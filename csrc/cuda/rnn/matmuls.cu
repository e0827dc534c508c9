// The large matmuls around the recurrence, over all tokens at once:
//
//   forward:    slots = x w_ih^T
//   backward:   grad_x = dz w_ih      grad_w_ih = dz^T x      grad_w_hh = dz^T old_h
//
// A compact pass first gathers its tokens' rows of x, so padding is never multiplied. Only the
// device knows how many tokens there are, so the matmuls run up to a bound, over rows of zeros.
#include "cuda/rnn/operands.cuh"
#include "cuda/rnn/pass.cuh"

namespace fastrnn::rnn {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

// Copies between rows of x, or of its gradient, and a buffer with an entry for each token.
struct RowCopy {
  void *rows, *tokens;
  DType row_type, token_type;
  int row_stride, token_stride;
  int columns, bound;             // The columns are a token's.
  const int *token_rows, *count;  // Null if the pass is not compact.
  // Unless `hidden` is 0, a row is [.., gates, hidden] and a token [.., hidden, 4].
  int hidden, gates;
  bool to_rows;
};

// A warp takes kWarpSize * kBatch columns of a token. Spare tokens get zeros, and give nothing.
constexpr int kBatch = 8;

__global__ void __launch_bounds__(kThreads) rnn_copy_rows(const __grid_constant__ RowCopy p) {
  const int parts = ceil_div(p.columns, kWarpSize * kBatch);
  const int64_t job = int64_t{block_index()} * kWarps + warp(), token = job / parts;
  if (token >= p.bound) return;
  const bool real = !p.count || token < *p.count;
  const int64_t row = real && p.token_rows ? p.token_rows[token] : token;
  const int first = (job - token * parts) * kWarpSize * kBatch + lane();
  // A lane's columns are all one slot. One that no gate reaches is like a spare token.
  const int slot = first % kSlots;
  const bool in_row = real && (p.hidden == 0 || slot < p.gates);
  if (!in_row && p.to_rows) return;
  const auto index = [&](int column, bool of_row) {
    if (!of_row) return token * p.token_stride + column;
    if (p.hidden == 0) return row * p.row_stride + column;
    const int unit = column / kSlots, direction = unit >= p.hidden;
    return row * p.row_stride + unit + ((p.gates - 1) * direction + slot) * p.hidden;
  };
  const DType from = p.to_rows ? p.token_type : p.row_type;
  uint32_t bits[kBatch] = {};
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int column = first + i * kWarpSize;
    if (!in_row || column >= p.columns) continue;
    bits[i] = load_bits(p.to_rows ? p.tokens : p.rows, index(column, !p.to_rows), from);
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int column = first + i * kWarpSize;
    if (column >= p.columns) break;
    store(p.to_rows ? p.rows : p.tokens, index(column, p.to_rows),
          p.to_rows ? p.row_type : p.token_type, widen_bits(bits[i], from));
  }
}

// For whole rows, at the positions of one direction.
RowCopy row_copy(const Pass& p, const void* rows, void* tokens, int direction, int bound) {
  const int* table = p.scratch.token_rows;
  const int columns = p.input_size ? p.x_width : kSlots * p.width;
  return {.rows = const_cast<void*>(rows),
          .tokens = tokens,
          .row_type = p.dtype,
          .token_type = p.dtype,
          .row_stride = p.x_width,
          .token_stride = columns,
          .columns = columns,
          .bound = bound,
          .token_rows = p.compact ? table + int64_t{direction} * p.capacity : nullptr,
          .count = p.compact ? p.token_count() : nullptr,
          .hidden = p.input_size ? 0 : p.hidden,
          .gates = p.input_slots.gates};
}

void run(const RowCopy& copy, const Stream& stream) {
  const int64_t warps = copy.bound * ceil_div(copy.columns, kWarpSize * kBatch);
  launch(rnn_copy_rows, stream, {ceil_div(warps, kWarps), kThreads}, copy);
}

// x with a row for each token.
const void* gathered_x(const Pass& p, int direction, int bound, const Stream& stream) {
  if (!p.compact) return p.x;
  run(row_copy(p, p.x, p.scratch.token_x, direction, bound), stream);
  return p.scratch.token_x;
}

}  // namespace

void project_inputs(const Pass& p, int bound, const Stream& stream) {
  // In a span of time the directions are at different tokens, so each has a matmul of its own.
  const int parts = p.first_span < p.steps ? p.directions : 1, all = kSlots * p.width;
  for (int part = 0, columns = all / parts; part < parts; ++part) {
    const int64_t first = part * columns;
    float* slots = reinterpret_cast<float*>(p.slots) + first;
    if (p.input_size) {
      const void* weights = advanced(p.scratch.w_ih, first * p.input_size, p.dtype);
      gemm(stream, {bound,
                    columns,
                    p.x_width,
                    {gathered_x(p, part, bound, stream), p.x_width},
                    {weights, p.input_size, true},
                    p.dtype,
                    p.tf32,
                    slots,
                    all,
                    DType::kFloat32});
    } else {
      const void* rows = advanced(p.x, part * (p.x_width / parts), p.dtype);
      RowCopy copy = row_copy(p, rows, slots, part, bound);
      copy.columns = columns;
      copy.token_type = DType::kFloat32;
      run(copy, stream);
    }
  }
}

void differentiate_weights(const Pass& p, int direction, int directions, Operand inputs,
                           int64_t columns, float* gradient, int64_t stride, const Stream& stream) {
  const int64_t slots = kSlots * p.hidden;
  const Operand dz{advanced(p.scratch.grad_slots, direction * slots, p.dtype), kSlots * p.width,
                   true};
  gemm(stream, {directions * slots, columns, p.capacity, dz, inputs, p.dtype, p.tf32, gradient,
                stride, DType::kFloat32});
}

void differentiate_matmuls(const Pass& p, const Stream& stream) {
  const Scratch& s = p.scratch;
  const int all = kSlots * p.width;
  if (s.grad_w_ih) {
    const Operand x{gathered_x(p, 0, p.capacity, stream), p.x_width};
    differentiate_weights(p, 0, p.directions, x, p.x_width, s.grad_w_ih, p.input_size, stream);
  }
  for (int64_t d = 0; s.grad_w_hh && d < p.directions; ++d) {
    const Operand old_h{advanced(s.old_h, d * p.hidden, p.dtype), p.width};
    float* gradient = s.grad_w_hh + d * kSlots * p.hidden * p.hidden;
    differentiate_weights(p, d, 1, old_h, p.hidden, gradient, p.hidden, stream);
  }
  if (!p.grads.x) return;
  void* by_token = !p.input_size ? s.grad_slots : p.compact ? s.token_x : p.grads.x;
  if (p.input_size) {
    gemm(stream, {p.capacity,
                  p.x_width,
                  all,
                  {s.grad_slots, all},
                  {s.w_ih, p.input_size},
                  p.dtype,
                  p.tf32,
                  by_token,
                  p.x_width,
                  p.dtype});
  }
  if (by_token == p.grads.x) return;
  RowCopy copy = row_copy(p, p.grads.x, by_token, 0, p.capacity);
  copy.to_rows = true;
  run(copy, stream);
}

}  // namespace fastrnn::rnn
