// A stack that can be left and resumed. It runs one function, which never returns.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstddef>
#include <new>

namespace emulator {

class Fibre {
 public:
  explicit Fibre(void (*function)()) : function_(function) {
    stack_ = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack_ == MAP_FAILED || mprotect(stack_, 1, PROT_NONE) != 0) throw std::bad_alloc();
  }
  Fibre(const Fibre&) = delete;
  Fibre& operator=(const Fibre&) = delete;
  ~Fibre() { munmap(stack_, kStackBytes); }

  // Returns when the fibre suspends. Only the first entry uses ucontext, which makes system calls.
  [[gnu::noinline]] void resume() {
    if (_setjmp(caller_) != 0) return;
    if (function_ == nullptr) _longjmp(own_, 1);
    start();
  }

  [[gnu::noinline]] void suspend() {
    if (_setjmp(own_) == 0) _longjmp(caller_, 1);
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10;

  [[gnu::noinline]] void start() {
    static size_t count = 0;
    ucontext_t context;
    getcontext(&context);
    // Stacks that all end at one offset in their pages would share a few sets of the cache.
    context.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes - ++count * 320 % 4096};
    context.uc_link = nullptr;
    makecontext(&context, function_, 0);
    function_ = nullptr;
    setcontext(&context);
  }

  static inline jmp_buf caller_;
  jmp_buf own_;
  void (*function_)();  // null once it has started
  void* stack_;
};

}  // namespace emulator
