// Warp-wide instructions. Each lane leaves its operands and waits; the last computes for all.
#include <cstring>

#include "common/dtype.h"
#include "machine.h"

namespace fastrnn::emulator {
namespace {

template <class Operands, class Compute>
void collective(Operands& mine, Site site, Compute compute) {
  Thread& thread = *machine.current;
  Warp& warp = *thread.warp;
  if (warp.arrived && warp.site.line != site.line) {
    fail("divergent warp: " + describe(site) + " meets " + describe(warp.site));
  }
  warp.site = site;
  warp.operands[thread.lane()] = &mine;
  if (++warp.arrived < kWarpSize) return suspend(site);
  compute([&](int lane) -> Operands& { return *static_cast<Operands*>(warp.operands[lane]); });
  warp.arrived = 0;
  warp.ready = ~(1u << thread.lane());
}

// One of the two float16 values in a register.
float element(uint32_t word, int index) {
  static const auto halves = [] {
    std::vector<float> values(1 << 16);
    for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = widen(Float16{uint16_t(bits)});
    return values;
  }();
  return halves[word >> 16 * index & 0xffff];
}

// PTX leaves the rounding of a tensor core's sums open, so take the worst: towards zero.
float truncate(double sum) { return bit_cast<double>(bit_cast<uint64_t>(sum) >> 29 << 29); }

}  // namespace

uint64_t shuffle(uint64_t value, int source_lane, Site site) {
  struct {
    uint64_t value;
    int source;
    uint64_t result;
  } mine{value, source_lane, 0};
  collective(mine, site, [](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane) of(lane).result = of(of(lane).source).value;
  });
  return mine.result;
}

void load_transposed(uint32_t* fragment, const void* row, Site site) {
  check_access(row, 16, 16, Access::kRead, Space::kShared);
  struct {
    uint32_t* fragment;
    uint16_t row[8];
  } mine{fragment, {}};
  memcpy(mine.row, row, 16);
  collective(mine, site, [](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int m = 0; m < 4; ++m) {
        const int first = 8 * m + 2 * (lane % 4), column = lane / 4;
        of(lane).fragment[m] = of(first).row[column] | uint32_t{of(first + 1).row[column]} << 16;
      }
    }
  });
}

void mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, Site site) {
  struct {
    float* sums;
    const uint32_t* a;
    uint32_t b[2];
  } mine{sums, a, {b0, b1}};
  collective(mine, site, [](auto of) {
    double left[16][16], right[16][8];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int group = lane / 4, member = lane % 4;
      for (int half = 0; half < 2; ++half) {
        for (int e = 0; e < 2; ++e) {
          const int k = 2 * (member + 4 * half) + e;
          left[group][k] = element(of(lane).a[2 * half], e);
          left[group + 8][k] = element(of(lane).a[2 * half + 1], e);
          right[k][group] = element(of(lane).b[half], e);
        }
      }
    }
    for (int row = 0; row < 16; ++row) {
      double product[8] = {};
      for (int k = 0; k < 16; ++k) {
        for (int column = 0; column < 8; ++column)
          product[column] += left[row][k] * right[k][column];
      }
      for (int column = 0; column < 8; ++column) {
        float& sum = of(4 * (row % 8) + column / 2).sums[2 * (row / 8) + column % 2];
        sum = truncate(sum + product[column]);
      }
    }
  });
}

}  // namespace fastrnn::emulator
