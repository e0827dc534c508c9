// All the layers of a frozen module. `FrozenStack` in fastrnn/reference/frozen_rnn.py defines the
// arguments. The kernel is for the CPU.
#include <algorithm>

#include "torch/ops/packed.h"
#include "torch/ops/rnn_stack.h"

namespace fastrnn::boundary {
namespace {

enum Slot {
  kMatrices = Stack::kCount,
  kBiases,
  kPeepholes,
  kReturnCells,
  kInputSize,
  kHiddenSize,
  kProjSize,
};

// As a module calls it, where the input may lack the batch axis.
FASTRNN_OP(frozen_stack) {
  const Tensor x = call[Stack::kX];
  if (!call.start(x, Gpu::kCuda) || call.on_gpu()) return;
  const Arguments matrices = call[kMatrices].items, biases = call[kBiases].items;
  const int64_t layers = call[Stack::kLayers].integer, cell = call[Stack::kCell].integer;
  const LayerSizes first{CellKind(cell), call[Stack::kDirections].integer, call[kInputSize].integer,
                         call[kHiddenSize].integer, call[kProjSize].integer};
  const int64_t directions = first.directions, hidden = first.hidden, each = 2 + !!first.projected;
  const bool returns_cells = call[kReturnCells].integer;
  const bool has_extras = first.projected || returns_cells || !call[kPeepholes].none;
  require(uint64_t(cell) <= uint64_t(CellKind::kRnnRelu) && (directions == 1 || directions == 2));
  require(!has_extras || (first.has_cell_state() && !call[Stack::kOneStep].integer));
  require(0 < layers && layers <= std::ssize(matrices));
  const int64_t count = layers * directions, gates = gate_count(first.cell);
  require(std::ssize(matrices) == count * each);
  require(biases.empty() || std::ssize(biases) == 2 * count);
  require(call[Stack::kBatchSizes].none || !call[Stack::kH0].none);

  const std::span formats = call.make<WeightFormat>(matrices.size());
  for (int64_t i = 0, at = 0; i < count; ++i, at += each) {
    // The recurrent weights come first, since they bound the sizes that the others multiply.
    formats[at + 1] = expect_packed(call, matrices[at + 1], gates, hidden, first.h_width());
    const int64_t inputs = i < directions ? first.inputs : directions * first.h_width();
    formats[at] = expect_packed(call, matrices[at], gates, hidden, inputs);
    if (each == 2) continue;
    formats[at + 2] = expect_packed(call, matrices[at + 2], 1, first.projected, hidden);
  }
  for (const Tensor bias : biases) call.expect(bias, {gates * hidden});
  call.expect(call[kPeepholes], {count, 3, hidden});

  Stack stack(call, first);
  const Tensor peepholes = call.dense(call[kPeepholes]);
  const Tensor cells = returns_cells ? call.empty(x.leading(), {directions * hidden}) : nullptr;
  const auto [out, hn, cn] = stack.run([&](int64_t layer, Params& params) {
    const auto own = [&](auto all) {
      return all.subspan(layer * (all.size() / layers), all.size() / layers);
    };
    const std::span own_formats = own(formats);
    params.add(
        {{"weights", call.dense_list(own(matrices))},
         {"formats", Param::list(own_formats.size(), [&](size_t i) { return own_formats[i]; })},
         {"biases", call.dense_list(own(biases))},
         {"raw_input", layer == 0}});
    if (peepholes) params.set("peepholes", call.part(peepholes, layer, layers));
    if (cells && layer == layers - 1) params.set("cells", cells);
    call.launch("frozen_rnn_forward", params);
  });
  const std::span results = call.make<Argument>(4);
  results[0].tensor = out, results[1].tensor = hn, results[2].tensor = cn,
  results[3].tensor = cells;
  call.give_list(results);
}

FASTRNN_OP(frozen_rnn) {
  const bool flat = call[Stack::kOneStep].integer || !call[Stack::kOffsets].none ||
                    !call[Stack::kBatchSizes].none;
  require(call[Stack::kX].tensor.dim() == (flat ? 2 : 3));
  frozen_stack(call);
}

}  // namespace
}  // namespace fastrnn::boundary
