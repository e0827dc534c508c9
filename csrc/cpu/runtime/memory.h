// Scratch memory, and cheaper first touches of large outputs.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <new>
#include <utility>

#include "common/portable.h"

namespace fastrnn {

// Asks for huge pages under a large buffer that is about to be written for the first time. Faulting
// it in 4 KiB at a time can take longer than the kernel that fills it.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  const int64_t address = reinterpret_cast<int64_t>(data);
  const int64_t begin = round_up(address, kHugePage);
  const int64_t end = (address + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// An uninitialised array that starts on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count = 0) {
    if (count == 0) return;
    // Aligned by hand: glibc's aligned allocations split the heap and are rarely reused.
    block_.reset(new char[count * sizeof(T) + 64]);
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<int64_t>(block_.get()), 64));
    prefer_huge_pages(data_, count * sizeof(T));
  }

  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  std::unique_ptr<char[]> block_;
  T* data_ = nullptr;
};

// An array of up to `capacity` objects, which needs no allocation if there are at most Inline.
template <class T, int Inline>
class SmallArray {
 public:
  explicit SmallArray(int64_t capacity)
      : spilled_(capacity > Inline ? capacity : 0),
        data_(capacity > Inline ? spilled_.data() : reinterpret_cast<T*>(inline_)) {}
  SmallArray(const SmallArray&) = delete;
  ~SmallArray() { clear(); }

  template <class... Arguments>
  void emplace_back(Arguments&&... arguments) {
    new (data_ + size_) T(std::forward<Arguments>(arguments)...);
    ++size_;
  }

  void clear() { std::destroy_n(data_, std::exchange(size_, 0)); }
  T* begin() const { return data_; }
  T* end() const { return data_ + size_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  alignas(T) char inline_[Inline * sizeof(T)];
  Scratch<T> spilled_;
  T* data_;
  int64_t size_ = 0;
};

// Many scratch arrays in one block. `lay_out(arena)` takes them, and must not touch them: if they
// do not fit in the block at hand, it runs again on a larger one.
//
// The process keeps one block of moderate size between calls. Otherwise the allocator tends to hand
// it back to the system, and faulting it in again costs a mid-sized layer a tenth of its time.
class Arena {
 public:
  template <class LayOut>
  explicit Arena(LayOut lay_out) : block_(kept_.exchange(nullptr)) {
    for (lay_out(*this); !fits(); lay_out(*this)) {
      block_.reset();
      block_.reset(new Block{used_, Scratch<char>(used_)});
      used_ = 0;
    }
  }

  ~Arena() {
    if (block_->size <= kMostBytesKept) delete kept_.exchange(block_.release());
  }

  static void free_kept_block() { delete kept_.exchange(nullptr); }

  template <class T>
  T* take(int64_t count) {
    const int64_t at = used_;
    used_ += round_up(count * sizeof(T), 64);
    return fits() ? reinterpret_cast<T*>(block_->bytes.data() + at) : nullptr;
  }

 private:
  struct Block {
    int64_t size;
    Scratch<char> bytes;
  };

  bool fits() const { return block_ && used_ <= block_->size; }

  static constexpr int64_t kMostBytesKept = 64 << 20;
  static inline std::atomic<Block*> kept_{nullptr};
  std::unique_ptr<Block> block_;
  int64_t used_ = 0;
};

}  // namespace fastrnn
