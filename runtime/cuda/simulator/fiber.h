// Switching between stacks.
#pragma once
#include <cstddef>

#if defined(__x86_64__) && defined(__ELF__) && !defined(SIM_PORTABLE_FIBERS)

// swapcontext makes a system call to save the signal mask, which is 25 times the cost of this.
struct Context {
  void *stack_pointer;
};

extern "C" __attribute__((visibility("hidden"))) void switch_context(Context *from, Context *to);
asm(R"(
  .pushsection .text
  .globl switch_context
  .hidden switch_context
switch_context:
  pushq %rbx; pushq %rbp; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq (%rsi), %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbp; popq %rbx
  ret
  .popsection
)");

inline void make_context(Context *context, char *stack, size_t bytes, void (*entry)()) {
  constexpr int SAVED_REGISTERS = 6;
  void **frame = reinterpret_cast<void **>(stack + bytes) - 2;  // as aligned as after a call
  frame[0] = reinterpret_cast<void *>(entry);
  frame[1] = nullptr;
  context->stack_pointer = frame - SAVED_REGISTERS;
}

#else

#include <ucontext.h>

using Context = ucontext_t;

inline void switch_context(Context *from, Context *to) { swapcontext(from, to); }

inline void make_context(Context *context, char *stack, size_t bytes, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = bytes;
  context->uc_link = nullptr;
  makecontext(context, entry, 0);
}

#endif
