// Threads, from the OpenMP pool that torch also uses.
#pragma once

#include <omp.h>

#include <atomic>
#include <exception>
#include <thread>

#include "common/portable.h"

namespace fastrnn {

// Runs body(rank, ranks) on `threads` threads, or on fewer if OpenMP grants fewer, and rethrows an
// exception from any of them. Pass torch's thread count or 1: a smaller team makes libgomp end the
// spare threads, and the next call pays to start them again.
template <class Body>
void parallel(int threads, Body&& body) {
  if (threads <= 1) return body(0, 1);
  std::exception_ptr error;
#pragma omp parallel num_threads(threads)
  try {
    body(omp_get_thread_num(), omp_get_num_threads());
  } catch (...) {
#pragma omp critical(fastrnn_error)
    error = std::current_exception();
  }
  if (error) std::rethrow_exception(error);
}

// A barrier for delays of a microsecond or less. It yields once one runs long, so that it also
// works with more threads than cores.
class alignas(64) SpinBarrier {
 public:
  void synchronise(int members) {
    if (members == 1) return;
    const int64_t ticket = arrivals_.fetch_add(1, std::memory_order_acq_rel);
    const int64_t goal = round_up(ticket + 1, members);
    for (int64_t spins = 0; arrivals_.load(std::memory_order_acquire) < goal; ++spins) {
      if (spins > kPatience) std::this_thread::yield();
    }
  }

 private:
  static constexpr int kPatience = 20000;
  std::atomic<int64_t> arrivals_{0};
};

}  // namespace fastrnn
