#include "cpu/runtime/memory.h"

#include "common/args.h"

namespace fastrnn {

// Lets a measurement of peak memory start from nothing.
FASTRNN_KERNEL(free_scratch) {
  Arena::free_kept_block();
  return 0;
}

}  // namespace fastrnn
