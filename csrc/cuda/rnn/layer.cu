// One pass of an LSTM or GRU layer, in one call:
//
//   forward:    prepare, project the inputs, recur; for each span of time
//   backward:   prepare, recur, differentiate the large matmuls, collect the parameters' gradients
#include <array>

#include "cuda/rnn/pass.cuh"

namespace fastrnn::rnn {
namespace {

TeamKernel team_kernel(const Team& team, bool backward) {
  return backward ? backward_kernel(team) : forward_kernel(team);
}

Plan plan_for(const Problem& problem, const Stream& stream) {
  return choose_plan(problem, device_limits(stream.device), [&](const Team& team) {
    if (team.variant == Variant::kGroup && !blocks_can_cooperate(stream)) return 0;
    return resident_teams(team_kernel(team, problem.backward), stream,
                          team.grid(1, problem.backward));
  });
}

void take_scratch(Pass& p) {
  p.take_common_scratch();
  Scratch& scratch = p.scratch;
  const int64_t groups = p.plan.variant == Variant::kGroup ? p.plan.teams : 0;
  const int64_t m_tiles = p.directions * p.matrix.m_tiles, tiles = p.tiles;
  const bool may_step = p.plan.variant == Variant::kStep || p.plan.variant == Variant::kGroup;
  const int64_t step_bytes = 2 * p.directions * tiles * p.matrix.k_tiles * k_tile_bytes(p.halves);

  scratch.take(scratch.counters, p.counter_count() * Scratch::kCounterStride);
  scratch.take(scratch.panels, m_tiles * p.matrix.k_tiles * panel_bytes(p.halves));
  scratch.take(scratch.row_scales, m_tiles * kMTile);
  scratch.take(scratch.exchange,
               may_step ? std::max(step_bytes, groups * p.plan.team.group_bytes(p.backward)) : 0);
}

// Returns false, having run nothing, if the device refuses to make the groups resident.
bool run_teams(const Pass& pass, const Stream& stream) {
  const auto& [variant, team, teams, arrangement] = pass.plan;
  const int64_t jobs = pass.problem().jobs(team);
  for (int64_t first = 0; first < jobs; first += teams) {
    const Grid grid = team.grid(std::min(teams, jobs - first), pass.backward);
    if (launch(team_kernel(team, pass.backward), stream, grid, TeamPass{pass, int(first)}))
      continue;
    if (first == 0) return false;
    throw std::runtime_error("fastrnn: the device refused a launch like one that it had accepted");
  }
  return true;
}

void recur(const Pass& pass, const Stream& stream) {
  if (pass.plan.variant == Variant::kStep || !run_teams(pass, stream)) run_steps(pass, stream);
}

// A span has room for its tokens whatever the lengths are. Few sequences can be long, so the spans
// of packed and ragged input grow.
void run_forward(Pass& p, const Stream& stream) {
  do {
    int bound = p.capacity;
    if (p.first_span < p.steps) {
      const int running = std::clamp<int64_t>(p.rows / (p.first_step + 1), 1, p.batch);
      p.span = std::min<int64_t>(p.capacity / running, p.steps - p.first_step);
      bound = running * p.span;
    }
    prepare(p, stream);
    project_inputs(p, bound, stream);
    recur(p, stream);
    p.first_step += p.span;
  } while (p.first_step < p.steps);
}

Pass pass_of(const Args& args) {
  const CellKind cell = supported_cell(args["cell"]);
  if (!bool(args["backward"])) {
    return {{args}, cell, {args["out"], args["cells"], args["hn"], args["cn"]}, {}};
  }
  const Gradients grads{args["grad_out"], args["grad_cells"],    args["grad_hn"],
                        args["grad_cn"],  args["grad_x"],        args["grad_h0"],
                        args["grad_c0"],  args["grad_peepholes"]};
  return {{args}, cell, {}, grads};
}

// Fills `report`, on the host, with the fields of `Plan` in kernels/rnn.py.
FASTRNN_KERNEL(rnn_plan) {
  const Problem problem{
      args["hidden_size"], args["directions"], halves_for(args["dtype"], args["tf32"]),
      args["batch"],       args["steps"],      args["backward"],
      args["variant"],     args["layout"]};
  const auto [variant, team, teams, shape] = plan_for(problem, Stream(args));
  using Report = std::array<int64_t, 6>;
  *static_cast<Report*>(args["report"]) =
      variant == Variant::kStep
          ? Report{int(variant),
                   Arrangement::kWarps,
                   problem.step().grid(shape).blocks,
                   1,
                   shape.shared_bytes(problem.halves),
                   shape.tiles()}
          : Report{
                int(variant), team.warps, team.blocks, teams, team.shared_bytes(problem.backward),
                team.tiles};
  return 0;
}

// Without `scratch` it runs nothing, and returns the bytes that it needs.
FASTRNN_KERNEL(rnn) {
  Pass p = pass_of(args);
  p.plan = plan_for(p.problem(), Stream(args));
  take_scratch(p);
  if (!p.scratch.base) return p.scratch.bytes;

  const Stream stream(args, p.scratch.workspace);
  if (p.backward) {
    prepare(p, stream);
    recur(p, stream);
    differentiate_matmuls(p, stream);
    collect_gradients(p, stream);
  } else {
    run_forward(p, stream);
  }
  return 0;
}

}  // namespace

void Pass::take_common_scratch() {
  require_in_bounds(capacity == rows || compact);
  Scratch& s = scratch = {.base = args["scratch"]};
  s.take(s.workspace, gemm_workspace_bytes(args["device"]));
  s.take(s.unit_sums, backward ? int64_t{token_runs()} * width : 0);
  s.take(s.sequences, int64_t{tiles} * kTile);
  s.take(s.visits, int64_t{directions} * capacity);
  s.take(s.step_starts, batch_sizes ? steps + 1 : 0);
  s.take(s.state_scales, backward ? 0 : directions * batch);
  s.take(s.carried_h, batch * width);
  s.take(s.carried_state, batch * width);

  const int64_t cells = int64_t{capacity} * width, all_slots = kSlots * width;
  const int each = args["weights"].items.size() / directions;
  const auto wanted = [&](int weight) {
    if (!backward) return false;
    const std::vector<Value>& outs = args["grad_weights"].items;
    return outs[weight].integer || outs[outs.size() - each + weight].integer;
  };
  if (!cache) s.take(slots, cells);
  if (compact) s.take(s.token_rows, int64_t{directions} * capacity + 1);
  if (compact && input_size) s.take(s.token_x, int64_t{capacity} * x_width, dtype);
  if (input_size && (!backward || grads.x)) s.take(s.w_ih, all_slots * input_size, dtype);
  if (!backward && each > 2) s.take(s.bias, width);
  if (backward) s.take(s.grad_slots, kSlots * cells, dtype);
  if (input_size && wanted(0)) s.take(s.grad_w_ih, all_slots * input_size);
  if (wanted(1)) {
    s.take(s.old_h, cells, dtype);
    s.take(s.grad_w_hh, all_slots * hidden);
  }
}

}  // namespace fastrnn::rnn
