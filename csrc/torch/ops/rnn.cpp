#include "torch/ops/rnn.h"

#include <algorithm>

#include "torch/backend.h"

namespace fastrnn::boundary {

void Rows::settle(Call& call, Sizes leading) {
  require(bool(lengths) + bool(offsets) + bool(batch_sizes) <= 1 && batch >= 0);
  require(offsets || (steps && *steps >= 0));
  count = leading.product();
  if (leading.size() == 2) {
    require(padded() && leading[batch_first] == *steps && leading[!batch_first] == batch);
  } else {
    require(leading.size() <= 1);
    require(padded() ? (batch == 1 && count == *steps) || (*steps == 1 && count == batch)
                     : leading.size() == 1);
  }
  call.expect(lengths, Scalar::kInt64, {batch});
  call.expect(resets, Scalar::kBool, leading);
  if (batch_sizes) {
    require(batch_sizes.on_host() && batch_sizes.dtype() == Scalar::kInt64 &&
            batch_sizes.dim() == 1 && batch_sizes.numel() == *steps);
  }
  if (offsets) call.expect_offsets(offsets, batch);
  for (Tensor* indices : {&lengths, &offsets, &batch_sizes, &resets})
    *indices = call.dense(*indices);
  if (!offsets) return;

  if (batch == 0) call.check_on_host(offsets, count);  // No GPU kernel will read them.
  if (!steps && call.on_gpu()) {
    const int64_t* at = call.on_host(offsets).data<int64_t>();
    steps = 0;
    for (int64_t i = 0; i < batch; ++i) {
      steps = std::max(*steps, int64_t(uint64_t(at[i + 1]) - uint64_t(at[i])));
    }
  }
  steps = std::min(steps.value_or(count), count);
  require(*steps >= 0);
}

void Rows::describe(Params& params) const {
  params.add({{"batch", batch},
              {"steps", *steps},
              {"rows", count},
              {"lengths", lengths},
              {"offsets", offsets},
              {"batch_sizes", batch_sizes},
              {"resets", resets},
              {"batch_stride", batch_first ? *steps : 1},
              {"time_stride", batch_first ? 1 : batch}});
}

LayerSizes LayerSizes::of(const Call& call, CellKind cell, Arguments weights, int64_t directions) {
  require((directions == 1 || directions == 2) && weights.size() % directions == 0);
  const size_t each = weights.size() / directions;
  require(2 <= each && each <= 5);
  const Tensor w_ih = weights[0], last = weights[each - 1];
  const bool biased = each >= 4, projects = each % 2;
  require(w_ih.dim() == 2 && w_ih.size(0) > 0 && w_ih.size(0) % gate_count(cell) == 0);
  const int64_t gates = w_ih.size(0);
  LayerSizes sizes{cell, directions, w_ih.size(1), gates / gate_count(cell)};
  require(sizes.inputs || each == 2);
  if (projects) {
    require(sizes.has_cell_state() && last.dim() == 2 && last.size(0) > 0);
    sizes.projected = last.size(0);
  }
  for (size_t first = 0; first < weights.size(); first += each) {
    call.expect(weights[first], {gates, sizes.inputs});
    call.expect(weights[first + 1], {gates, sizes.h_width()});
    for (int i = 2; biased && i < 4; ++i) call.expect(weights[first + i], {gates});
    if (projects) call.expect(weights[first + each - 1], {sizes.projected, sizes.hidden});
  }
  return sizes;
}

int64_t LayerSizes::cached_parts() const {
  return gate_count(cell) == 1 ? 1 : 5 + ceil_div(projected, hidden);
}

void LayerSizes::describe(Params& params) const {
  params.add({{"cell", cell},
              {"directions", directions},
              {"input_size", inputs},
              {"hidden_size", hidden},
              {"proj_size", projected}});
}

void LayerTensors::describe(Params& params) const {
  params.add({{"x", x},
              {"h0", h0},
              {"c0", c0},
              {"peepholes", peepholes},
              {"state_mask", state_mask},
              {"cache", cache},
              {"out", out},
              {"cells", cells},
              {"hn", hn},
              {"cn", cn}});
}

bool run_pass(Call& call, std::string_view cpu_kernel, Params& params, bool backward,
              bool decoder) {
  if (!call.on_gpu()) return call.launch(cpu_kernel, params), true;
  // Rows and sequences are numbered in 32 bits, with room for rounding up.
  constexpr int64_t kMostRows = (int64_t{1} << 31) - (1 << 24);
  const int64_t rows = params["rows"], batch = params["batch"], directions = params["directions"];
  if (const int64_t most = std::max(rows, batch * directions); most > kMostRows) {
    throw std::invalid_argument("on a GPU a recurrent layer takes at most " +
                                std::to_string(kMostRows) + " tokens and rows, got " +
                                std::to_string(most));
  }
  require_in_bounds(batch > 0 || rows == 0);
  if (batch == 0) return false;
  if (const Value& cache = params["cache"]; backward && cache.integer % 16) {
    params.set("cache", call.copy(static_cast<TensorInfo*>(cache.source), Scalar::kFloat32));
  }
  const GpuSettings settings = backend.gpu_settings(decoder);
  params.add(
      {{"tf32", settings.tf32},
       {"variant", settings.variant},
       {"layout", settings.layout},
       {"backward", backward},
       {"inference_bytes", backward || decoder ? int64_t{1} << 62 : settings.inference_bytes},
       {"scratch", Tensor()}});
  // Without scratch memory, the kernel returns how much it needs.
  const std::string_view kernel = decoder ? "attention_decoder" : "rnn";
  const Tensor scratch = call.empty(Scalar::kUInt8, {call.launch(kernel, params)});
  params.set("scratch", scratch);
  call.launch(kernel, params);
  call.discard(scratch);
  return true;
}

std::span<Argument> allocate_gradients(Call& call, Arguments leaves, Arguments needs) {
  require(needs.size() == leaves.size());
  const std::span grads = call.make<Argument>(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!needs[i].integer) continue;
    require(!leaves[i].none);
    grads[i].tensor = call.empty(kernel_dtype(call), leaves[i].tensor.sizes());
  }
  return grads;
}

void give_gradients(Call& call, std::span<Argument> grads) {
  for (Argument& grad : grads) {
    const Tensor wide = std::exchange(grad.tensor, call.dense_as(grad, call.dtype()));
    if (wide && wide.dtype() != call.dtype()) call.discard(wide);
  }
  call.give_list(grads);
}

}  // namespace fastrnn::boundary
