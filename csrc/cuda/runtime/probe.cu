// Tells whether this build can run on a device: it throws if the driver is too old, if the build
// holds no code for the GPU, or if torch has no cuBLAS.
#include "cuda/runtime/device.cuh"

namespace fastrnn {
namespace {

__global__ void empty_kernel(int) {}

FASTRNN_KERNEL(probe) {
  require_gemm();
  return compiled_architecture(empty_kernel);
}

}  // namespace
}  // namespace fastrnn
