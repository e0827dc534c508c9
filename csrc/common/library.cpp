// The one symbol that a library of kernels exports. csrc/torch/backend.cpp looks it up.
#include "common/args.h"

extern "C" __attribute__((visibility("default"))) const std::vector<fastrnn::Kernel>*
fastrnn_kernels() {
  return &fastrnn::registered_kernels();
}
