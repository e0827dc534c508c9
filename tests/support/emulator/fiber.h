// Switches between stacks: by hand on x86-64, through the far slower <ucontext.h> elsewhere.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && !defined(FASTRNN_PORTABLE_FIBERS)

namespace fastrnn::emulator {

class Fiber {
 public:
  // `entry` must never return.
  void start(char* stack, size_t bytes, void (*entry)()) {
    // As after a call: an empty return address, below a 16-byte boundary.
    void** top = reinterpret_cast<void**>(reinterpret_cast<uintptr_t>(stack + bytes) & ~15ul) - 1;
    *top = nullptr;
    stack_ = top;
    resume_ = reinterpret_cast<void*>(entry);
  }

  // A jump, not a return, keeps the processor's return predictor right: the lanes of a warp wait
  // at the same depth of the same calls. The compiler saves whichever registers are live.
  void switch_to(Fiber& next) {
    Fiber *from = this, *to = &next;
    asm volatile(
        "leaq 1f(%%rip), %%rax\n"
        "movq %%rsp, 0(%0)\n movq %%rbp, 8(%0)\n movq %%rax, 16(%0)\n"
        "movq 0(%1), %%rsp\n movq 8(%1), %%rbp\n jmp *16(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
          "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
          "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
  }

 private:
  void *stack_, *frame_, *resume_;
};

}  // namespace fastrnn::emulator

#else

#include <ucontext.h>

namespace fastrnn::emulator {

class Fiber {
 public:
  void start(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = bytes;
    context_.uc_link = nullptr;
    makecontext(&context_, entry, 0);
  }

  void switch_to(Fiber& next) { swapcontext(&context_, &next.context_); }

 private:
  ucontext_t context_;
};

}  // namespace fastrnn::emulator

#endif
