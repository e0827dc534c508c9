// What the persistent kernels of both passes share: a team's job, and a warp's resident weights.
#pragma once

#include "cuda/rnn/exchange.cuh"

namespace fastrnn::rnn {

// A team's job is its tiles in one direction. Tiles are sorted, so the longest jobs start first,
// and a job's first tile is its longest.
struct Job {
  int direction, tile, steps;
  int unit_group;  // This warp's, of this `tile`. If the job lacks that tile, one past the last.

  FASTRNN_DEVICE Job(const TeamPass& p, const Team& team, int index, int rank)
      : direction((p.first_job + index) % p.directions),
        tile((p.first_job + index) / p.directions * team.tiles),
        steps(p.scratch.sequences[tile * kTile].steps),
        unit_group(rank * team.block_unit_groups() + warp()) {
    if (team.tiles == 1 || warp() < team.block_unit_groups()) return;
    unit_group = ++tile < p.tiles ? unit_group - team.block_unit_groups()
                                  : team.block_unit_groups() * team.blocks;
    tile = min(tile, p.tiles - 1);
  }
};

struct PanelIndex {
  int m_tile, k_tile;
};

// A warp's panels: `kHeld` in registers, and the rest in shared memory. Each lane reads only what
// it has copied there itself, so they need no barrier. Panels outside the matrix are zeros.
template <int kHalves, int kHeld>
class ResidentWeights {
 public:
  // `locate` gives the PanelIndex of each of the warp's panels.
  template <class Locate>
  FASTRNN_DEVICE ResidentWeights(const TeamPass& p, int direction, char* memory, int spilled,
                                 Locate locate)
      : shared_(reinterpret_cast<Panel<kHalves>*>(memory) + warp() * spilled) {
    const Matrix matrix = p.matrix;
    const auto* panels = reinterpret_cast<const Panel<kHalves>*>(p.scratch.panels) +
                         direction * matrix.m_tiles * matrix.k_tiles;
    const auto find = [&](int i) {
      const auto [m_tile, k_tile] = locate(i);
      return m_tile < matrix.m_tiles && k_tile < matrix.k_tiles ? m_tile * matrix.k_tiles + k_tile
                                                                : -1;
    };
    for (int i = 0; i < spilled; ++i) {
      const int at = find(kHeld + i);
      copy_panel(shared_[i], panels + max(at, 0), at >= 0);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int at = find(i);
      held_[i] = at >= 0 ? Weights<kHalves>::of(panels[at]) : Weights<kHalves>{};
    }
    if (spilled == 0) return;
    commit_copies();
    wait_for_copies<0>();
  }

  // `i` must be known when compiling, or the panels would leave their registers.
  FASTRNN_DEVICE const Weights<kHalves>& held(int i) const { return held_[i]; }

  FASTRNN_DEVICE Weights<kHalves> spilled(int i) const {
    return Weights<kHalves>::of(shared_[i - kHeld]);
  }

 private:
  Weights<kHalves> held_[kHeld];
  Panel<kHalves>* shared_;
};

// What a kernel is built for. A lone block may run with fewer warps.
template <class ExchangeType, int kHalfCount, int kWarpCount, bool kBackward, int kTileCount>
struct TeamShape {
  using Exchange = ExchangeType;
  static constexpr Variant kVariant = Exchange::kVariant;
  static constexpr bool kAlone = kVariant == Variant::kBlock;
  static constexpr int kHalves = kHalfCount, kWarps = kWarpCount, kThreads = kWarps * kWarpSize;
  static constexpr int kTiles = kTileCount;
  static constexpr int kHeld = Team{kVariant, kHalves, kWarps, 1}.held_panels(kBackward);
  static constexpr int kLonePanels = kWarps / 2;  // Of each warp, when the block is alone.
  // Where the weights leave room, two blocks share an SM and hide each other's waits.
  static constexpr int kBlocksPerSM = kAlone && kWarps * kHalves == 8 ? 2 : 1;
};

}  // namespace fastrnn::rnn
