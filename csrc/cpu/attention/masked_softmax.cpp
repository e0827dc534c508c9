// Softmax over the real entries of each row, and its gradient. A thread owns a run of rows.
#include "cpu/attention/softmax.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/partition.h"
#include "cpu/runtime/threads.h"

namespace fastrnn {
namespace {

// A row costs as much again as this many entries, and a thread is worth starting for this many.
constexpr int64_t kRowCost = 48, kParallelCost = 16384;

TokenRows read_rows(const Args& args) {
  const TokenRows rows{args["offsets"], args["lengths"], args["rows"],
                       args["width"],   args["total"],   args["rows_per_length"]};
  rows.require_valid();
  return rows;
}

// This thread's rows. Where many examples have many rows each, whole examples are weighed.
Range own_rows(const TokenRows& rows, int rank, int ranks) {
  const int64_t step = rows.rows_per_length;
  if (ranks == 1 || (step > 1 && rows.count < 4 * ranks * step))
    return partition(rows.count, rank, ranks);
  std::vector<int64_t> before(rows.count / step + 1);
  for (int64_t i = 0; i * step < rows.count; ++i) {
    before[i + 1] = before[i] + kRowCost + rows.length(i * step) + rows.slots(i * step) / 4;
  }
  const Range mine =
      partition_by_work(rows.count / step, [&](int64_t i) { return before[i]; }, rank, ranks);
  return {mine.begin * step, mine.end * step};
}

struct RowTile {
  int rows;
  int64_t first, begin[kSoftmaxRows + 1], length[kSoftmaxRows];
  float* buffer;
  int64_t buffer_stride;
};

// Calls body(tile, write) for tiles of rows, and zeroes their padding in `output`.
template <class T, class Body>
void write_rows(const TokenRows& rows, int threads, T* output, bool buffered, Body body) {
  prefer_huge_pages(output, rows.total * sizeof(T));
  const int64_t stride = round_up(rows.longest(), kLanes), most = softmax_rows(stride);
  const bool small = rows.total + rows.count * kRowCost < kParallelCost;
  parallel(small ? 1 : threads, [&](int rank, int ranks) {
    const FlushDenormals flush;
    const Range mine = own_rows(rows, rank, ranks);
    const Scratch<float> buffer(buffered && mine.size() ? most * stride : 0);
    RowTile tile{.buffer = buffer.data(), .buffer_stride = stride};
    const auto write = [&](int r, int64_t i, Vec v) __attribute__((always_inline)) {
      store(output + tile.begin[r] + i, v, tile.begin[r + 1] - tile.begin[r] - i);
    };
    int64_t length = 0, valid_until = 0;
    for (tile.first = mine.begin; tile.first < mine.end; tile.first += tile.rows) {
      tile.rows = std::min(most, mine.end - tile.first);
      for (int r = 0; r <= tile.rows; ++r) tile.begin[r] = rows.begin(tile.first + r);
      for (int r = 0; r < tile.rows; ++r) {
        if (const int64_t row = tile.first + r, step = rows.rows_per_length; row >= valid_until) {
          length = rows.length(row);
          valid_until = step == 1 ? 0 : round_up(row + 1, step);
        }
        tile.length[r] = length;
      }
      body(tile, write);
      for (int r = 0; r < tile.rows; ++r) {
        const int64_t slots = tile.begin[r + 1] - tile.begin[r];
        for (int64_t i = round_up(tile.length[r], kLanes); i < slots; i += kLanes)
          write(r, i, Vec{});
      }
    }
  });
}

// Which of the next flags are set, when `readable` of them exist.
FASTRNN_INLINE IntVec load_flags(const uint8_t* flags, int64_t readable) {
  uint8_t lanes[16] = {};
  if (readable < kLanes) flags = std::copy_n(flags, readable, lanes) - readable;
#if defined(__AVX512F__)
  return IntVec(_mm512_maskz_cvtepu8_epi32(-1, _mm_loadu_epi8(flags))) != 0;
#elif defined(__AVX2__)
  return IntVec(_mm256_cvtepu8_epi32(_mm_loadu_si64(flags))) != 0;
#else
  return IntVec{flags[0], flags[1], flags[2], flags[3]} != 0;
#endif
}

}  // namespace

FASTRNN_KERNEL(masked_softmax_forward) {
  const TokenRows rows = read_rows(args);
  const uint8_t* mask = args["mask"];  // [mask_rows, width], or null.
  const int64_t rows_per_mask = args["rows_per_mask"], mask_rows = args["mask_rows"];
  dispatch(args["dtype"], [&]<class T>(T) {
    const T* scores = args["scores"];  // [total]
    T* weights = args["weights"];      // [total]
    write_rows(rows, args["threads"], weights, true, [&](const RowTile& tile, auto write) {
      int64_t flags[kSoftmaxRows];
      for (int r = 0; mask && r < tile.rows; ++r) {
        flags[r] = (tile.first + r) / rows_per_mask % mask_rows * rows.width;
      }
      const auto read = [&](int r, int64_t i) __attribute__((always_inline)) {
        const Vec x = load(scores + tile.begin[r] + i, rows.total - tile.begin[r] - i);
        if (!mask) return x;
        const int64_t at = flags[r] + i;
        return load_flags(mask + at, mask_rows * rows.width - at) ? splat(-INFINITY) : x;
      };
      softmax_tile(
          tile.rows, [&](int r) { return tile.length[r]; },
          [&](int r) { return tile.buffer + r * tile.buffer_stride; }, read, write);
    });
  });
  return 0;
}

FASTRNN_KERNEL(masked_softmax_backward) {
  const TokenRows rows = read_rows(args);
  dispatch(args["dtype"], [&]<class T>(T) {
    const T *weights = args["weights"], *grad = args["grad"];  // [total]
    T* grad_scores = args["grad_scores"];                      // [total]
    write_rows(rows, args["threads"], grad_scores, false, [&](const RowTile& tile, auto write) {
      const auto reader = [&](const T* from) {
        return [&, from](int r, int64_t i) __attribute__((always_inline)) {
          return load(from + tile.begin[r] + i, tile.length[r] - i);
        };
      };
      softmax_tile_gradient<sizeof(T) == 2>(
          tile.rows, [&](int r) { return tile.length[r]; }, reader(weights), reader(grad), write);
    });
  });
  return 0;
}

}  // namespace fastrnn
