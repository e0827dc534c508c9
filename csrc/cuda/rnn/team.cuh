// What the persistent kernels of both passes share: a team's job, and a warp's resident weights.
#pragma once

#include "cuda/rnn/cells.cuh"
#include "cuda/rnn/exchange.cuh"

namespace fastrnn::lstm {

// A team's job is its tiles in one direction. Tiles are sorted, so the longest jobs start first,
// and a job's first tile is its longest.
struct Job {
  int direction, tile, steps;
  int octet;  // This warp's, of this `tile`. If the job lacks that tile, one past the last.

  FASTRNN_DEVICE Job(const TeamPass& p, const Team& team, int index, int rank)
      : direction((p.first_job + index) % p.directions),
        tile((p.first_job + index) / p.directions * team.tiles),
        steps(p.scratch.sequences[tile * kTile].steps),
        octet(rank * team.block_octets() + warp()) {
    if (team.tiles == 1 || warp() < team.block_octets()) return;
    octet = ++tile < p.tiles ? octet - team.block_octets() : team.block_octets() * team.blocks;
    tile = min(tile, p.tiles - 1);
  }
};

struct PanelIndex {
  int strip, chunk;
};

// A warp's panels: `kHeld` in registers, and the rest in shared memory. Each lane reads only what
// it has copied there itself, so they need no barrier. Panels outside the matrix are zeros.
template <int kPlanes, int kHeld>
class ResidentWeights {
 public:
  // `locate` gives the PanelIndex of each of the warp's panels.
  template <class Locate>
  FASTRNN_DEVICE ResidentWeights(const TeamPass& p, int direction, char* memory, int spilled,
                                 Locate locate)
      : shared_(reinterpret_cast<Panel<kPlanes>*>(memory) + warp() * spilled) {
    const Matrix matrix = p.matrix;
    const auto* panels = reinterpret_cast<const Panel<kPlanes>*>(p.scratch.panels) +
                         direction * matrix.strips * matrix.chunks;
    const auto find = [&](int i) {
      const auto [strip, chunk] = locate(i);
      return strip < matrix.strips && chunk < matrix.chunks ? strip * matrix.chunks + chunk : -1;
    };
    for (int i = 0; i < spilled; ++i) {
      const int at = find(kHeld + i);
      copy_panel(shared_[i], panels + max(at, 0), at >= 0);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int at = find(i);
      held_[i] = at >= 0 ? Weights<kPlanes>::of(panels[at]) : Weights<kPlanes>{};
    }
    if (spilled == 0) return;
    commit_copies();
    wait_for_copies<0>();
  }

  // `i` must be known when compiling, or the panels would leave their registers.
  FASTRNN_DEVICE const Weights<kPlanes>& held(int i) const { return held_[i]; }

  FASTRNN_DEVICE Weights<kPlanes> spilled(int i) const {
    return Weights<kPlanes>::of(shared_[i - kHeld]);
  }

 private:
  Weights<kPlanes> held_[kHeld];
  Panel<kPlanes>* shared_;
};

// What a kernel is built for. A lone block may run with fewer warps.
template <class ExchangeType, int kPlaneCount, int kWarpCount, bool kBackward, int kTileCount>
struct TeamShape {
  using Exchange = ExchangeType;
  static constexpr Variant kVariant = Exchange::kVariant;
  static constexpr bool kAlone = kVariant == Variant::kBlock;
  static constexpr int kPlanes = kPlaneCount, kWarps = kWarpCount, kThreads = kWarps * kWarpSize;
  static constexpr int kTiles = kTileCount;
  static constexpr int kHeld = Team{kVariant, kPlanes, kWarps, 1}.held_panels(kBackward);
  static constexpr int kLonePanels = kWarps / 2;  // Of each warp, when the block is alone.
  // Where the weights leave room, two blocks share an SM and hide each other's waits.
  static constexpr int kBlocksPerSM = kAlone && kWarps * kPlanes == 8 ? 2 : 1;
};

}  // namespace fastrnn::lstm
