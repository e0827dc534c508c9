// The copies of lengths, offsets and masks that a backward pass reads: see
// fastrnn/_saved_indices.py.
#include "torch/call.h"

namespace fastrnn::boundary {
namespace {

FASTRNN_OP(copy) { call.give({call.copy(call[0], call[0].tensor.dtype())}); }

}  // namespace
}  // namespace fastrnn::boundary
