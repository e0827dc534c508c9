// A `Gemm` for the Triton ops, whose launchers are Python: see `Matmul` in kernels/cuda.py.
#include "cuda/runtime/device.cuh"

namespace fastrnn {
namespace {

FASTRNN_KERNEL(matmul_workspace_bytes) { return gemm_workspace_bytes(args["device"]); }

FASTRNN_KERNEL(matmul) {
  const auto operand = [&](std::string_view name) -> Operand {
    const std::vector<Value>& fields = args[name].items;
    return {fields[0], fields[1], fields[2]};
  };
  gemm(Stream(args, args["workspace"]),
       {args["m"], args["n"], args["k"], operand("a"), operand("b"), args["input"], args["tf32"],
        args["c"], args["c_stride"], args["output"], args["add"]});
  return 0;
}

}  // namespace
}  // namespace fastrnn
