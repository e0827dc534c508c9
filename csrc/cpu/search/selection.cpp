// sub_nested_seq and seq_slice. Both name *segments*, runs of consecutive tokens, and copy them end
// to end: segment s starts at token sources[s] and fills out_offsets[s] up to out_offsets[s + 1].
//
// Forward, a thread owns an equal part of the output's bytes. Backward, it owns blocks of the
// input's gradient, and adds the segments that overlap a block in the order of the output.
#include <numeric>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/offsets.h"
#include "cpu/runtime/partition.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/elements.h"

namespace fastrnn {
namespace {

constexpr int64_t kThreadedBytes = 128 << 10;

// Either `indices` and `groups`, or at least one of `starts` and `ends`.
struct Selectors {
  const Args& args;
  const int64_t* offsets = args["offsets"];  // [rows + 1]
  const int64_t* groups = args["groups"];    // [examples + 1], or null
  const int64_t* indices = args["indices"];  // [examples, k]
  const int64_t* starts = args["starts"];    // [rows, k]
  const int64_t* ends = args["ends"];        // [rows, k]
  int64_t rows = args["rows"], examples = args["examples"], k = args["k"];
  bool whole_rows = args["whole_rows"];

  // Calls visit(tokens) for each segment of an example. Flat input is one example.
  template <class Visit>
  void for_each_segment(int64_t example, Visit visit) const {
    const Range own = groups ? Range{groups[example], groups[example + 1]} : Range{0, rows};
    if (whole_rows) {
      for (int64_t slot = example * k; slot < (example + 1) * k && indices[slot] != -1; ++slot) {
        require_in_bounds(indices[slot] >= 0 && indices[slot] < own.size());
        const int64_t row = own.begin + indices[slot];
        visit(Range{offsets[row], offsets[row + 1]});
      }
      return;
    }
    for (int64_t row = own.begin; row < own.end; ++row) {
      const int64_t first = offsets[row], length = offsets[row + 1] - first;
      for (int64_t slot = row * k; slot < (row + 1) * k; ++slot) {
        const int64_t start = starts ? starts[slot] : 0, end = ends ? ends[slot] : length - 1;
        if (start == -1 || (ends && end == -1)) break;
        require_in_bounds(0 <= start && start <= end && end < length);
        visit(Range{first + start, first + end + 1});
      }
    }
  }
};

struct Segments {
  const Args& args;
  int64_t* sources = args["sources"];          // [count]
  int64_t* out_offsets = args["out_offsets"];  // [count + 1]
  int64_t count = args["segments"];
  int64_t width = args["width"];  // Elements in a token.
};

void copy_segments(const Segments& segments, int64_t token_bytes, const char* from, char* to,
                   int threads) {
  const int64_t* offsets = segments.out_offsets;
  const int64_t bytes = offsets[segments.count] * token_bytes;
  if (bytes == 0) return;
  prefer_huge_pages(to, bytes);
  parallel(bytes < kThreadedBytes ? 1 : threads, [&](int rank, int ranks) {
    const Range own = partition(bytes, rank, ranks);
    int64_t at = own.begin;
    int64_t s = std::upper_bound(offsets, offsets + segments.count, at / token_bytes) - offsets - 1;
    for (; at < own.end; ++s) {
      const int64_t end = std::min(offsets[s + 1] * token_bytes, own.end);
      memcpy(to + at, from + (segments.sources[s] - offsets[s]) * token_bytes + at, end - at);
      at = end;
    }
  });
}

constexpr int64_t kBlock = 4096;  // Elements whose float32 sums stay in the first-level cache.

// For each block of the input, the segments that overlap it, in order.
class Overlaps {
 public:
  Overlaps(const Segments& segments, int64_t blocks) : firsts_(blocks + 2) {
    const auto for_each_overlap = [&](auto visit) {
      for (int64_t s = 0; s < segments.count; ++s) {
        const Range span = elements(segments, s);
        if (span.size() == 0) continue;
        for (int64_t b = span.begin / kBlock; b * kBlock < span.end; ++b) visit(b, s);
      }
    };
    for_each_overlap([&](int64_t block, int64_t) { ++firsts_[block + 2]; });
    std::partial_sum(firsts_.begin(), firsts_.end(), firsts_.begin());
    segments_ = Scratch<int64_t>(firsts_.back());
    for_each_overlap([&](int64_t block, int64_t s) { segments_[firsts_[block + 1]++] = s; });
  }

  // The elements of the input that a segment copies.
  static Range elements(const Segments& segments, int64_t s) {
    const int64_t length = segments.out_offsets[s + 1] - segments.out_offsets[s];
    return {segments.sources[s] * segments.width, (segments.sources[s] + length) * segments.width};
  }

  Range of(int64_t block) const { return {firsts_[block], firsts_[block + 1]}; }
  int64_t segment(int64_t overlap) const { return segments_[overlap]; }

  // A block costs about as much as an overlap does.
  Range partition_blocks(int64_t part, int64_t parts) const {
    const auto work_before = [&](int64_t block) { return firsts_[block] + block; };
    return partition_by_work(std::ssize(firsts_) - 2, work_before, part, parts);
  }

 private:
  std::vector<int64_t> firsts_;
  Scratch<int64_t> segments_;
};

// Writes the float32 sums of a block that at least one segment overlaps.
template <class T>
void add_block(const Segments& segments, const Overlaps& overlaps, Range block, const T* grad_out,
               float* sums) {
  const Range found = overlaps.of(block.begin / kBlock);
  for (int64_t overlap = found.begin; overlap < found.end; ++overlap) {
    const int64_t s = overlaps.segment(overlap);
    const Range span = Overlaps::elements(segments, s);
    const int64_t begin = std::max(span.begin, block.begin);
    const int64_t count = std::min(span.end, block.end) - begin;
    const T* from = grad_out + segments.out_offsets[s] * segments.width + (begin - span.begin);
    float* to = sums + (begin - block.begin);
    if (overlap == found.begin) {
      std::fill(sums, to, 0.0f);
      convert(from, count, to);
      std::fill(to + count, sums + block.size(), 0.0f);
      continue;
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      store(to + i, load(to + i, count - i) + load(from + i, count - i), count - i);
    }
  }
}

template <class T>
void add_segments(const Segments& segments, int64_t tokens, const T* grad_out, T* grad,
                  int threads) {
  const int64_t size = tokens * segments.width;
  const int64_t out_size = segments.out_offsets[segments.count] * segments.width;
  const Overlaps overlaps(segments, ceil_div(size, kBlock));
  prefer_huge_pages(grad, size * sizeof(T));
  if ((size + out_size) * int64_t{sizeof(T)} < 2 * kThreadedBytes) threads = 1;
  parallel(threads, [&](int rank, int ranks) {
    const Range own = overlaps.partition_blocks(rank, ranks);
    for (int64_t b = own.begin; b < own.end; ++b) {
      const Range block{b * kBlock, std::min(size, (b + 1) * kBlock)};
      if (overlaps.of(b).size() == 0) {
        std::fill_n(grad + block.begin, block.size(), T{});
      } else if constexpr (std::is_same_v<T, float>) {
        add_block(segments, overlaps, block, grad_out, grad + block.begin);
      } else {
        alignas(64) float sums[kBlock];
        add_block(segments, overlaps, block, grad_out, sums);
        convert(sums, block.size(), grad + block.begin);
      }
    }
  });
}

// Checks the selectors, and writes the output's tokens, segments, longest row and largest example.
FASTRNN_KERNEL(selection_measure) {
  const Selectors selectors{args};
  require_offsets(selectors.offsets, selectors.rows, args["tokens"]);
  if (selectors.groups) require_offsets(selectors.groups, selectors.examples, selectors.rows);
  int64_t tokens = 0, segments = 0, longest = 0, largest = 0;
  for (int64_t example = 0; example < selectors.examples; ++example) {
    const int64_t earlier = segments;
    selectors.for_each_segment(example, [&](Range segment) {
      ++segments;
      tokens += segment.size();
      longest = std::max(longest, segment.size());
    });
    largest = std::max(largest, segments - earlier);
  }
  int64_t* sizes = args["sizes"];
  std::ranges::copy(std::initializer_list{tokens, segments, longest, largest}, sizes);
  return 0;
}

// Follows selection_measure, whose checks and sizes it relies on.
FASTRNN_KERNEL(selection_forward) {
  const Selectors selectors{args};
  const Segments segments{args};
  int64_t* out_groups = args["out_groups"];  // [examples + 1]
  int64_t count = 0, tokens = 0;
  out_groups[0] = segments.out_offsets[0] = 0;
  for (int64_t example = 0; example < selectors.examples; ++example) {
    selectors.for_each_segment(example, [&](Range segment) {
      segments.sources[count] = segment.begin;
      segments.out_offsets[++count] = tokens += segment.size();
    });
    out_groups[example + 1] = count;
  }
  const int64_t element_bytes = args["element_bytes"];
  copy_segments(segments, segments.width * element_bytes, args["values"], args["out"],
                args["threads"]);
  return 0;
}

FASTRNN_KERNEL(selection_backward) {
  const Segments segments{args};
  const int64_t tokens = args["tokens"];
  require_offsets(segments.out_offsets, segments.count, args["out_tokens"]);
  for (int64_t s = 0; s < segments.count; ++s) {
    const int64_t length = segments.out_offsets[s + 1] - segments.out_offsets[s];
    require_in_bounds(segments.sources[s] >= 0 && segments.sources[s] <= tokens - length);
  }
  dispatch(args["dtype"], [&]<class T>(T) {
    add_segments<T>(segments, tokens, args["grad_out"], args["grad"], args["threads"]);
  });
  return 0;
}

}  // namespace
}  // namespace fastrnn
