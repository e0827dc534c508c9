// The persistent backward kernel: a team takes its sequences from their last step to their first.
//
// dz is four times as wide as dh, so dz stays in its block and dh travels. In a step each warp
// computes its unit group's dz. The block multiplies its K tiles of dz by every M tile of the
// weights, and sends each M tile's partial sums to the block that owns those units, which adds them
// in a fixed order. A lone block has two warps to an M tile, for its even and its odd K tiles.
#include "cuda/rnn/backward_cells.cuh"
#include "cuda/rnn/team.cuh"

namespace fastrnn::rnn {
namespace {

// Entry source * (warps / 2) + s of an inbox holds the block's M tile s, as one source sees it. The
// M tiles of a second tile follow those of the first.
template <int kBatch>
FASTRNN_DEVICE Packet<float, 2> add_sources(const Sums* inbox, const Team& team) {
  const Sums* mine = inbox + warp() / 2;
  Packet<float, 2> total{};
#pragma unroll 1
  for (int first = 0; first < team.sources(); first += kBatch) {
    Packet<float, 2> parts[kBatch] = {};  // All loads start before the first is needed.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int source = first + i;
      if (source < team.sources())
        parts[i] = unit_group_sums(mine[source * (team.warps / 2)], warp());
    }
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) total.items[i % 2] += parts[i / 2].items[i % 2];
  }
  return total;
}

// Panel i is K tile 2 * i + warp % 2 of M tile warp / 2.
template <class Shape, class Resident>
FASTRNN_DEVICE void multiply_alone(BlockExchange& exchange, const Resident& weights,
                                   const KTile<Shape::kHalves>* dz, const Team& team) {
  Packet<float, 4> sums{};
#pragma unroll
  for (int i = 0; i < Shape::kLonePanels; ++i) {
    if (i >= Shape::kHeld && i % 2 == 0 && 2 * i >= team.warps) break;
    const auto& k_tile = dz[2 * i + warp() % 2];
    const auto panel = i < Shape::kHeld ? weights.held(i) : weights.spilled(i);
    add_matmul(sums.items, panel, Columns<Shape::kHalves>::of(k_tile), scales_of(k_tile));
  }
  exchange.put(0, warp() % 2 * (team.warps / 2) + warp() / 2, sums);
}

// Panel turn * kUnitGroups + i is the block's unit group i of M tile turn * kWarps + warp. One
// turn's sums travel while the next multiplies.
template <class Shape, class Resident>
FASTRNN_DEVICE void multiply_together(typename Shape::Exchange& exchange, const Resident& weights,
                                      const KTile<Shape::kHalves>* dz, const Team& team, int rank) {
  constexpr int kWarps = Shape::kWarps, kUnitGroups = kWarps / Shape::kTiles,
                kOwned = kUnitGroups / 2;
  constexpr int kHeldTurns = Shape::kHeld / kUnitGroups;
  Columns<Shape::kHalves> columns[kWarps];
#pragma unroll
  for (int i = 0; i < kWarps; ++i) columns[i] = Columns<Shape::kHalves>::of(dz[i]);
  const auto take_turn = [&](int turn, auto panel) {
    const int owner = 2 * Shape::kTiles * turn + warp() / kOwned;
    if (owner >= team.blocks) return;
    Packet<float, 4> sums[Shape::kTiles] = {};
#pragma unroll
    for (int i = 0; i < kUnitGroups; ++i) {
      const auto m_tile = panel(turn * kUnitGroups + i);
#pragma unroll
      for (int k_tile = i; k_tile < kWarps; k_tile += kUnitGroups) {
        add_matmul(sums[k_tile / kUnitGroups].items, m_tile, columns[k_tile],
                   scales_of(dz[k_tile]));
      }
    }
#pragma unroll
    for (int t = 0; t < Shape::kTiles; ++t) {
      exchange.put(owner, (rank * Shape::kTiles + t) * kOwned + warp() % kOwned, sums[t]);
    }
  };
#pragma unroll
  for (int turn = 0; turn < kHeldTurns; ++turn) {
    take_turn(turn, [&](int i) { return weights.held(i); });
  }
#pragma unroll 1
  for (int turn = kHeldTurns; turn < team.backward_m_tiles(); ++turn) {
    take_turn(turn, [&](int i) { return weights.spilled(i); });
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocksPerSM)
    rnn_team_backward(const __grid_constant__ TeamPass p) {
  constexpr int kHalves = Shape::kHalves, kWarps = Shape::kWarps,
                kUnitGroups = kWarps / Shape::kTiles;
  constexpr bool kAlone = Shape::kAlone;
  constexpr bool kFar = Shape::kVariant != Variant::kGroup;  // A group's exchange hides DRAM.
  // Where registers allow, dz is stored while the sums travel.
  constexpr bool kRecordsLate = !kAlone && kWarps == 4 && kHalves == 1;
  constexpr int kBatch = kAlone ? 2 : Shape::kVariant == Variant::kCluster ? 4 : 16;
  const Team team{Shape::kVariant, kHalves, kAlone ? p.plan.team.warps : kWarps,
                  kAlone ? 1 : p.plan.team.blocks, Shape::kTiles};
  const int index = block_index() / team.blocks, rank = block_index() % team.blocks;
  const Job job(p, team, index, rank);
  if (job.steps == 0) return;

  // dz has two buffers: a warp's inbox may fill while another is still multiplying.
  typename Shape::Exchange exchange(p, index, rank);
  auto* buffers = reinterpret_cast<KTile<kHalves>*>(exchange.spare_memory());
  if (kAlone) {
    // The matmul runs over a fixed number of K tiles, so those without a warp must be zero.
    for (int i = warp(); i < 2 * kWarps; i += team.warps) {
      if (i % kWarps < team.warps) continue;
      for (int word = lane(); word < int(sizeof(KTile<kHalves>) / sizeof(Words));
           word += kWarpSize) {
        reinterpret_cast<Words*>(buffers + i)[word] = {};
      }
    }
  }
  exchange.open();

  const ResidentWeights<kHalves, Shape::kHeld> weights(
      p, job.direction, reinterpret_cast<char*>(buffers + 2 * kWarps),
      kAlone ? Shape::kLonePanels - Shape::kHeld : team.spilled_panels(true), [&](int i) {
        return kAlone ? PanelIndex{warp() / 2, 2 * i + warp() % 2}
                      : PanelIndex{i / kUnitGroups * kWarps + warp(),
                                   rank * kUnitGroups + i % kUnitGroups};
      });
  BackwardCells<kHalves> cells(p, {p, job.direction, job.tile, job.steps - 1}, job.unit_group);
  if (kFar) cells.start_walking(p);
#pragma unroll 1
  for (int remaining = job.steps; remaining > 0; --remaining) {
    KTile<kHalves>* dz = buffers + exchange.parity() * kWarps;
    cells.compute(p, dz[warp()]);
    if (!kRecordsLate) cells.record(p);
    sync_block();  // Also puts all reads of the last inbox before anything this block now sends.
    // The next step's loads hide behind a lone block's matmul, or behind a team's exchange.
    if constexpr (kAlone) {
      cells.template advance<kFar>(p);
      multiply_alone<Shape>(exchange, weights, dz, team);
    } else {
      multiply_together<Shape>(exchange, weights, dz, team, rank);
      exchange.close();
      if (kRecordsLate) cells.record(p);
      cells.template advance<kFar>(p);
    }
    cells.receive(add_sources<kBatch>(exchange.receive_sums(), team));
  }
  cells.finish(p);
  exchange.leave();
}

template <class Exchange, int kHalves, int kWarps, int kTiles = 1>
constexpr TeamKernel kKernel =
    rnn_team_backward<TeamShape<Exchange, kHalves, kWarps, true, kTiles>>;

template <class Exchange, int kFewWarps>
TeamKernel kernel_for(int halves, int warps) {
  if (halves == 2) return kKernel<Exchange, 2, kFewWarps>;
  return warps <= kFewWarps ? kKernel<Exchange, 1, kFewWarps> : kKernel<Exchange, 1, 2 * kFewWarps>;
}

}  // namespace

TeamKernel backward_kernel(const Team& team) {
  if (team.tiles == 2) return kKernel<GroupExchange, 1, 8, 2>;
  if (team.variant == Variant::kCluster)
    return kernel_for<ClusterExchange, 4>(team.halves, team.warps);
  if (team.variant == Variant::kGroup) return kernel_for<GroupExchange, 4>(team.halves, team.warps);
  return kernel_for<BlockExchange, 8>(team.halves, team.warps);
}

}  // namespace fastrnn::rnn
