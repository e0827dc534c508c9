// context = softmax(scale * query @ key^T) @ value over the real keys of each row, and its
// gradient.
//
// A thread owns a run of queries and takes them in blocks whose scores stay in cache. The backward
// pass computes the weights again, so nothing is kept between the passes.
#include <span>

#include "cpu/attention/plan.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/threads.h"

namespace fastrnn {
namespace {

// Scratch for a float32 matrix, reused from row to row.
class Buffer {
 public:
  Matrix<float> shaped(int64_t rows, int64_t width) {
    const int64_t stride = round_up(width, kLanes);
    if (rows * stride > capacity_) memory_ = Scratch<float>(capacity_ = rows * stride * 3 / 2);
    return {memory_.data(), stride};
  }

  // `from` in float32, copied only if it must be.
  template <class T>
  Matrix<const float> widened(Matrix<const T> from, int64_t rows, int64_t width) {
    if constexpr (std::is_same_v<T, float>) {
      return from;
    } else {
      const Matrix<float> to = shaped(rows, width);
      copy(from, to, rows, width);
      return to;
    }
  }

  // A place to compute what `deliver` then puts in `out`: `out` itself, if it is float32.
  template <class T>
  Matrix<float> staging(Matrix<T> out, int64_t rows, int64_t width) {
    if constexpr (std::is_same_v<T, float>) return out;
    return shaped(rows, width);
  }

  template <class T>
  static void deliver(Matrix<float> staged, Matrix<T> out, int64_t rows, int64_t width) {
    if (static_cast<void*>(staged.data) != out.data) copy(staged, out, rows, width);
  }

 private:
  template <class From, class To>
  static void copy(Matrix<From> from, Matrix<To> to, int64_t rows, int64_t width) {
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < width; j += kLanes) {
        store(to(i) + j, load(from(i) + j, width - j), width - j);
      }
    }
  }

  Scratch<float> memory_;
  int64_t capacity_ = 0;
};

// The real keys of one row at a time.
struct RealKeys {
  int64_t count = 0;
  const int64_t* picks = nullptr;  // Their positions, if they are not the first `count`.
  std::vector<int64_t> positions;

  void find(const AttentionParams& p, int64_t row) {
    count = p.real_keys(row);
    picks = nullptr;
    if (!p.mask) return;
    const uint8_t* flags = p.mask + p.keys.begin(row);
    if (std::count(flags, flags + count, 0) == count) return;
    positions.clear();
    for (int64_t j = 0; j < p.keys.length(row); ++j) {
      if (!flags[j]) positions.push_back(j);
    }
    count = positions.size();
    picks = positions.data();
  }

  int64_t position(int64_t j) const { return picks ? picks[j] : j; }

  template <class T>
  Matrix<T> among(Matrix<T> all) const {
    return {all.data, all.stride, picks};
  }

  // Zeroes the others of `slots` adjacent tokens.
  template <class T>
  void zero_padding(T* tokens, int64_t slots, int64_t width) const {
    int64_t next = picks ? 0 : count;
    for (int64_t j = 0; picks && j < count; next = picks[j++] + 1) {
      fill_zeros(tokens + next * width, (picks[j] - next) * width);
    }
    fill_zeros(tokens + next * width, (slots - next) * width);
  }
};

// What a thread needs in both passes.
template <class T>
struct Worker {
  const AttentionParams& p;
  RealKeys real{};
  Buffer query_buffer{}, weight_buffer{}, result_buffer{};

  // Calls body(first query, count, their vectors, their weights) for blocks of a row's queries.
  template <class Body>
  void for_each_block(int64_t row, Range queries, Body body) {
    // Enough queries to pay for packing the keys, unless their scores would be huge.
    const int64_t keys = std::max<int64_t>(real.count, 1);
    const int64_t most = std::min(std::clamp<int64_t>((1 << 16) / keys, 120, 240),
                                  std::max<int64_t>((1 << 22) / keys, 1));
    const int64_t blocks = ceil_div(queries.size(), most);
    for (int64_t index = 0; index < blocks; ++index) {
      const Range block = partition(queries.size(), index, blocks);
      const int64_t first = queries.begin + block.begin, count = block.size();
      const auto query =
          query_buffer.widened(p.query.at<T>(p.queries, row, first), count, p.key_width);
      const Matrix<float> weights = weight_buffer.shaped(count, real.count);
      inner(count, real.count, p.key_width, query, real_rows(p.key, row), weights);
      for_each_softmax_tile(count, [&](int64_t i, int rows) {
        const auto scores = rows_of(weights(i), weights.stride);
        softmax_tile(
            rows, [n = real.count](int) { return n; }, scores,
            [=, scale = p.scale](int r, int64_t j) { return load(scores(r) + j) * scale; },
            [=](int r, int64_t j, Vec v) { store(scores(r) + j, v); });
      });
      body(first, count, query, weights);
    }
  }

  template <class Body>
  void for_each_softmax_tile(int64_t queries, Body body) const {
    const int64_t most = softmax_rows(real.count);
    for (int64_t i = 0; i < queries; i += most) body(i, std::min(most, queries - i));
  }

  Matrix<const T> real_rows(const StridedTokens& tokens, int64_t row) const {
    return real.among(tokens.at<T>(p.keys, row, 0));
  }

  // Writes factors @ (the real rows of `tokens`) to the rows of `out` that belong to these queries.
  void mix_into(T* out, int64_t width, int64_t row, int64_t first, int64_t count,
                Matrix<float> factors, const StridedTokens& tokens) {
    const Matrix<T> rows{out + (p.queries.begin(row) + first) * width, width};
    const Matrix<float> sums = result_buffer.staging(rows, count, width);
    mix(count, real.count, width, {factors.data, factors.stride, 1}, real_rows(tokens, row), sums,
        false);
    Buffer::deliver(sums, rows, count, width);
  }
};

// Calls body(part) for each run between two boundaries.
template <class Body>
void for_each_part(const std::vector<Boundary>& boundaries, Body body) {
  const int parts = boundaries.size() - 1;
  parallel(parts, [&](int rank, int ranks) {
    const FlushDenormals flush;
    for (int part = rank; part < parts; part += ranks) body(part);
  });
}

template <class T>
void forward(const AttentionParams& p, int threads) {
  T* context = p.args["context"];      // [query_total, value_width]
  T* all_weights = p.args["weights"];  // See weight_slots. May be null.
  prefer_huge_pages(context, p.queries.total * p.value_width * sizeof(T));
  const std::vector<Boundary> boundaries = partition_queries(p, threads, false);
  for_each_part(boundaries, [&](int part) {
    Worker<T> worker{p};
    const RealKeys& real = worker.real;
    for_each_row(p, boundaries[part], boundaries[part + 1], [&](int64_t row, Range queries) {
      worker.real.find(p, row);
      worker.for_each_block(row, queries, [&](int64_t first, int64_t count, auto, auto weights) {
        worker.mix_into(context, p.value_width, row, first, count, weights, p.value);
        for (int64_t i = 0; all_weights && i < count; ++i) {
          const Range slots = p.weights_of(row, first + i);
          T* out = all_weights + slots.begin;
          real.zero_padding(out, slots.size(), 1);
          if (real.picks) {
            for (int64_t j = 0; j < real.count; ++j) out[real.picks[j]] = narrow<T>(weights(i)[j]);
          } else {
            Buffer::deliver({weights(i)}, Matrix<T>{out}, 1, real.count);
          }
        }
      });
    });
  });
}

// The gradient of the keys or of the values.
template <class T>
struct KeyGradient {
  T* data;  // [key_total, width], or null if nobody needs it.
  int64_t width;

  Matrix<T> of(const AttentionParams& p, int64_t row) const {
    return {data + p.keys.begin(row) * width, width};
  }
};

// out(j) = the sum over i < count of factors(i)[j] * rows(i), in bfloat16. Overwrites `factors`.
template <class Rows>
void spread_pairs(int64_t keys, int64_t count, int64_t width, Matrix<float> factors, Rows rows,
                  Matrix<float> out, bool add) {
  pair_rows(factors, count, keys, {factors.data, factors.stride});
  multiply(keys, width, pair_count(count), Strided{rows_of(factors.data, 1), factors.stride},
           b_pairs(ByRows{rows}, count), out, [&](int64_t j) { return add ? out(j) : nullptr; });
}

// One thread's terms of both key gradients, for a row that several threads share.
struct PartialSums {
  int64_t row = -1;
  Buffer buffers[2];
  Matrix<float> sums[2];
};

template <class T>
struct Backward {
  const AttentionParams& p;
  const T* grad_context = p.args["grad_context"];  // [query_total, value_width]
  const T* grad_weights = p.args["grad_weights"];  // See weight_slots. May be null.
  T* grad_query = p.args["grad_query"];            // [query_total, key_width], or null.
  KeyGradient<T> grads[2] = {{p.args["grad_key"], p.key_width},
                             {p.args["grad_value"], p.value_width}};
  bool key_is_value = p.args["key_is_value"];  // Then grad_key receives both gradients.

  struct Thread : Worker<T> {
    Buffer upstream_buffer{}, score_buffer{}, sum_buffers[2]{};
  };

  // The gradient of a block's scores.
  Matrix<float> score_gradients(Thread& thread, int64_t row, int64_t first, int64_t count,
                                Matrix<float> weights, Matrix<const float> upstream) const {
    const RealKeys& real = thread.real;
    const Matrix<float> result = thread.score_buffer.shaped(count, real.count);
    inner(count, real.count, p.value_width, upstream, thread.real_rows(p.value, row), result);
    for (int64_t i = 0; grad_weights && i < count; ++i) {
      const T* direct = grad_weights + p.weights_of(row, first + i).begin;
      for (int64_t j = 0; j < real.count; ++j) result(i)[j] += widen(direct[real.position(j)]);
    }
    thread.for_each_softmax_tile(count, [&](int64_t i, int rows) {
      const auto y = rows_of(weights(i), weights.stride), grad = rows_of(result(i), result.stride);
      softmax_tile_gradient<false>(
          rows, [n = real.count](int) { return n; },
          [=](int r, int64_t j) { return load(y(r) + j); },
          [=](int r, int64_t j) { return load(grad(r) + j); },
          [=, scale = p.scale](int r, int64_t j, Vec v) { store(grad(r) + j, v * scale); });
    });
    return result;
  }

  // Writes these queries' gradients, and their terms of the key gradients to `sums`.
  void sweep(Thread& thread, int64_t row, Range queries, const Matrix<float> (&sums)[2]) const {
    thread.for_each_block(
        row, queries, [&](int64_t first, int64_t count, auto query, auto weights) {
          const Matrix<const T> given{grad_context + (p.queries.begin(row) + first) * p.value_width,
                                      p.value_width};
          const auto upstream = thread.upstream_buffer.widened(given, count, p.value_width);
          const auto spread = [&](int to, Matrix<float> factors, Matrix<const float> rows,
                                  bool add) {
            if (!grads[to].data) return;
            if constexpr (kHasBFloat16Dot && std::is_same_v<T, BFloat16>) {
              if (uses_bfloat16_dot<T>() && count > kFewRows) {
                return spread_pairs(thread.real.count, count, grads[to].width, factors, rows,
                                    sums[to], add);
              }
            }
            mix(thread.real.count, count, grads[to].width, {factors.data, 1, factors.stride}, rows,
                sums[to], add);
          };
          const bool later = first > queries.begin;
          if (grad_query || grads[0].data) {
            const auto scores = score_gradients(thread, row, first, count, weights, upstream);
            if (grad_query)
              thread.mix_into(grad_query, p.key_width, row, first, count, scores, p.key);
            spread(0, scores, query, later);
          }
          spread(key_is_value ? 0 : 1, weights, upstream, later || key_is_value);
        });
  }

  void whole_row(Thread& thread, int64_t row) const {
    RealKeys& real = thread.real;
    const int64_t queries = p.queries.slots(row);
    if (queries == 0) real = {};
    Matrix<float> sums[2];
    for (int i : {0, 1}) {
      if (!grads[i].data) continue;
      const Matrix<T> out = real.among(grads[i].of(p, row));
      sums[i] = thread.sum_buffers[i].staging(out, real.count, grads[i].width);
    }
    sweep(thread, row, {0, queries}, sums);
    for (int i : {0, 1}) {
      if (!grads[i].data) continue;
      const Matrix<T> out = grads[i].of(p, row);
      Buffer::deliver(sums[i], real.among(out), real.count, grads[i].width);
      real.zero_padding(out.data, p.keys.slots(row), grads[i].width);
    }
  }

  // Adds up, in order, one part of the keys of a row that several threads worked on.
  void combine(std::span<const PartialSums> terms, int rank, int ranks) const {
    const int64_t row = terms[0].row;
    RealKeys real;
    real.find(p, row);
    const Range mine = partition(real.count, rank, ranks);
    for (int i : {0, 1}) {
      if (!grads[i].data) continue;
      const int64_t width = grads[i].width;
      const Matrix<T> out = grads[i].of(p, row);
      if (rank == 0) real.zero_padding(out.data, p.keys.slots(row), width);
      for (int64_t j = mine.begin; j < mine.end; ++j) {
        for (int64_t at = 0; at < width; at += kLanes) {
          Vec total{};
          for (const PartialSums& term : terms) total += load(term.sums[i](j) + at, width - at);
          store(out(real.position(j)) + at, total, width - at);
        }
      }
    }
  }

  void run(int threads) const {
    if (grad_query) prefer_huge_pages(grad_query, p.queries.total * p.key_width * sizeof(T));
    for (const auto& [data, width] : grads) {
      if (data) prefer_huge_pages(data, p.keys.total * width * sizeof(T));
    }
    const std::vector<Boundary> boundaries = partition_queries(p, threads, true);
    std::vector<PartialSums> partials(2 * (boundaries.size() - 1));  // A run's first and last rows.
    for_each_part(boundaries, [&](int part) {
      Thread thread{{p}};
      for_each_row(p, boundaries[part], boundaries[part + 1], [&](int64_t row, Range queries) {
        thread.real.find(p, row);
        if (queries.size() == p.queries.slots(row)) return whole_row(thread, row);
        PartialSums& partial = partials[2 * part + (row != boundaries[part].row)];
        partial.row = row;
        for (int i : {0, 1}) {
          partial.sums[i] =
              partial.buffers[i].shaped(grads[i].data ? thread.real.count : 0, grads[i].width);
        }
        sweep(thread, row, queries, partial.sums);
      });
    });
    std::erase_if(partials, [](const PartialSums& partial) { return partial.row < 0; });
    if (partials.empty()) return;
    parallel(threads, [&](int rank, int ranks) {
      for (auto from = partials.begin(), to = from; from != partials.end(); from = to) {
        while (to != partials.end() && to->row == from->row) ++to;
        combine({from, to}, rank, ranks);
      }
    });
  }
};

}  // namespace

FASTRNN_KERNEL(masked_attention_forward) {
  const AttentionParams p{args};
  p.require_valid();
  dispatch(args["dtype"], [&]<class T>(T) { forward<T>(p, args["threads"]); });
  return 0;
}

FASTRNN_KERNEL(masked_attention_backward) {
  const AttentionParams p{args};
  p.require_valid();
  dispatch(args["dtype"], [&]<class T>(T) { Backward<T>{p}.run(args["threads"]); });
  return 0;
}

}  // namespace fastrnn
