// The large matmuls around the recurrence, over all tokens at once:
//
//   forward:    gates = x w_ih^T
//   backward:   grad_x = dz w_ih      grad_w_ih = dz^T x      grad_w_hh = dz^T old_h
//
// A compact pass first gathers its tokens' rows of x, so padding is never multiplied. Only the
// device knows how many tokens there are, so the matmuls run up to a bound, over rows of zeros.
#include "cuda/rnn/operands.cuh"
#include "cuda/rnn/pass.cuh"

namespace fastrnn::lstm {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

// Copies between rows of x, or of its gradient, and a buffer with an entry for each token.
struct RowCopy {
  void *rows, *tokens;
  DType row_type, token_type;
  int64_t stride;  // Of both.
  int columns, bound;
  const int *token_rows, *count;  // Null if the pass is not compact.
  int hidden;                     // Unless 0, a row is [.., 4, hidden] and a token [.., hidden, 4].
  bool to_rows;
};

// A warp takes kWarpSize * kBatch columns of a token. Spare tokens get zeros, and give nothing.
constexpr int kBatch = 8;

__global__ void __launch_bounds__(kThreads) lstm_copy_rows(const __grid_constant__ RowCopy p) {
  const int parts = ceil_div(p.columns, kWarpSize * kBatch);
  const int64_t job = int64_t{block_index()} * kWarps + warp(), token = job / parts;
  if (token >= p.bound) return;
  const bool real = !p.count || token < *p.count;
  if (!real && p.to_rows) return;
  const int64_t row = real && p.token_rows ? p.token_rows[token] : token;
  const int first = (job - token * parts) * kWarpSize * kBatch + lane();
  const auto index = [&](int column, bool in_rows) {
    if (!in_rows) return token * p.stride + column;
    if (p.hidden == 0) return row * p.stride + column;
    const int unit = column / kGates, direction = unit >= p.hidden;
    return row * p.stride + unit + ((kGates - 1) * direction + column % kGates) * p.hidden;
  };
  const DType from = p.to_rows ? p.token_type : p.row_type;
  uint32_t bits[kBatch] = {};
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int column = first + i * kWarpSize;
    if (!real || column >= p.columns) continue;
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
  return {const_cast<void*>(rows),
          tokens,
          p.dtype,
          p.dtype,
          p.x_width,
          p.x_width,
          bound,
          p.compact ? table + int64_t{direction} * p.capacity : nullptr,
          p.compact ? p.token_count() : nullptr,
          p.input_size ? 0 : p.hidden};
}

void run(const RowCopy& copy, const Stream& stream) {
  const int64_t warps = copy.bound * ceil_div(copy.columns, kWarpSize * kBatch);
  launch(lstm_copy_rows, stream, {ceil_div(warps, kWarps), kThreads}, copy);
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
  const int parts = p.first_span < p.steps ? p.directions : 1, all = kGates * p.width;
  for (int part = 0, columns = all / parts; part < parts; ++part) {
    const int64_t first = part * columns;
    float* gates = reinterpret_cast<float*>(p.gates) + first;
    if (p.input_size) {
      const void* weights = advanced(p.scratch.w_ih, first * p.input_size, p.dtype);
      gemm(stream, {bound,
                    columns,
                    p.x_width,
                    {gathered_x(p, part, bound, stream), p.x_width},
                    {weights, p.input_size, true},
                    p.dtype,
                    p.tf32,
                    gates,
                    all,
                    DType::kFloat32});
    } else {
      RowCopy copy = row_copy(p, advanced(p.x, first, p.dtype), gates, part, bound);
      copy.columns = columns;
      copy.token_type = DType::kFloat32;
      run(copy, stream);
    }
  }
}

void differentiate_weights(const Pass& p, int direction, int directions, Operand inputs,
                           int64_t columns, float* gradient, int64_t stride, const Stream& stream) {
  const int64_t gates = kGates * p.hidden;
  const Operand dz{advanced(p.scratch.grad_gates, direction * gates, p.dtype), kGates * p.width,
                   true};
  gemm(stream, {directions * gates, columns, p.capacity, dz, inputs, p.dtype, p.tf32, gradient,
                stride, DType::kFloat32});
}

void differentiate_matmuls(const Pass& p, const Stream& stream) {
  const Scratch& s = p.scratch;
  const int all = kGates * p.width;
  if (s.grad_w_ih) {
    const Operand x{gathered_x(p, 0, p.capacity, stream), p.x_width};
    differentiate_weights(p, 0, p.directions, x, p.x_width, s.grad_w_ih, p.input_size, stream);
  }
  for (int64_t d = 0; s.grad_w_hh && d < p.directions; ++d) {
    const Operand old_h{advanced(s.old_h, d * p.hidden, p.dtype), p.width};
    float* gradient = s.grad_w_hh + d * kGates * p.hidden * p.hidden;
    differentiate_weights(p, d, 1, old_h, p.hidden, gradient, p.hidden, stream);
  }
  if (!p.grad_x) return;
  void* by_token = !p.input_size ? s.grad_gates : p.compact ? s.token_x : p.grad_x;
  if (p.input_size) {
    gemm(stream, {p.capacity,
                  p.x_width,
                  all,
                  {s.grad_gates, all},
                  {s.w_ih, p.input_size},
                  p.dtype,
                  p.tf32,
                  by_token,
                  p.x_width,
                  p.dtype});
  }
  if (by_token == p.grad_x) return;
  RowCopy copy = row_copy(p, p.grad_x, by_token, 0, p.capacity);
  copy.to_rows = true;
  run(copy, stream);
}

}  // namespace fastrnn::lstm
