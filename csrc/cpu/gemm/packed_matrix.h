// A matrix B that is packed once, never changed, and multiplied many times.
#pragma once

#include "cpu/gemm/matmul.h"

namespace fastrnn {

// A format says how many 32-bit lanes K entries take, and how the operands are read into them.
struct Float32Format {
  static constexpr bool kBFloat16Dot = false;
  static int64_t lanes(int64_t k_size) { return k_size; }
  static auto a_operand(const auto& a, int64_t) { return a; }
  static auto b_operand(const auto& b, int64_t) { return b; }
};

struct BFloat16DotFormat {
  static constexpr bool kBFloat16Dot = true;
  static int64_t lanes(int64_t k_size) { return pair_count(k_size); }
  static auto a_operand(const auto& a, int64_t k_size) { return a_pairs(a, k_size); }
  static auto b_operand(const auto& b, int64_t k_size) { return b_pairs(b, k_size); }
};

// A view of panels in memory that the caller owns.
template <class Format>
class PackedMatrix {
 public:
  PackedMatrix(const float* panels, int64_t k_size, int64_t columns)
      : panels_(panels), k_size_(k_size), columns_(columns) {}

  // `space` holds packed_floats(k_size, columns). Threads may each pack one of its `parts`.
  template <class B>
  static void pack(const B& b, int64_t k_size, int64_t columns, float* space, int part, int parts) {
    const int64_t lanes = Format::lanes(k_size);
    const Range own = partition(panel_count(columns), part, parts);
    for (int64_t p = own.begin; p < own.end; ++p) {
      const Range span = panel_columns(columns, p);
      pack_panel(Format::b_operand(b, k_size), {0, lanes}, span, space + span.begin * lanes);
    }
  }

  // As the function `multiply`. The panels are read from the last if `descending`.
  template <class Row, class Out, class Addend>
  void multiply(int64_t rows, const ByRows<Row>& a, Out out, Addend addend, bool descending) const {
    const int64_t panels = panel_count(columns_), lanes = Format::lanes(k_size_);
    const int64_t k_blocks = k_block_count(lanes);
    const auto part = [&](int64_t p, int64_t k_block) {
      const Range span = panel_columns(columns_, descending ? panels - 1 - p : p);
      const Range k = partition(lanes, k_block, k_blocks);
      return Part{span, k, panels_ + span.begin * lanes + packed_floats(k.begin, span.size())};
    };
    if (panels == 0) return;
    Part next = part(0, 0);
    for (int64_t p = 0; p < panels; ++p) {
      for (int64_t k_block = 0; k_block < k_blocks; ++k_block) {
        const Part now = next;
        if (k_block + 1 < k_blocks) {
          next = part(p, k_block + 1);
        } else if (p + 1 < panels) {
          next = part(p + 1, 0);
        }
        // The first tiles fetch the next part, which may be as far away as main memory.
        int64_t fetched = 0;
        const auto earlier = [&](int64_t i) -> const float* {
          return k_block ? out(i) : addend(i);
        };
        const auto run = [&](Tile& tile) {
          if (rows > kTileRows && fetched < packed_floats(next.k.size(), next.span.size())) {
            tile.ahead = next.data + fetched;
            tile.ahead_step = kLineFloats;
            fetched += now.k.size() * kLineFloats;
          }
          multiply_tile(tile, now.data, now.k.size(), now.span.begin, now.span.size());
        };
        for_each_tile(rows, strided(Format::a_operand(a, k_size_)), now.k, Format::kBFloat16Dot,
                      out, earlier, run);
      }
    }
  }

 private:
  static constexpr int64_t kLineFloats = 16;

  // One K block of one panel.
  struct Part {
    Range span, k;
    const float* data;
  };

  const float* panels_;
  int64_t k_size_, columns_;
};

}  // namespace fastrnn
