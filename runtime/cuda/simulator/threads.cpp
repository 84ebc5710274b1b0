// Runs the threads of a launch.
//
// The lanes of a warp take turns, each running until it stops: at a warp instruction, at a barrier
// or at the kernel's end. All 32 must stop at the same place. After a warp instruction the same
// warp goes round again; otherwise the next warp does, and all warps must agree in the same way.
// A thread that ends hands its stack to the next, so a kernel that never waits never switches.
#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>

#include "fiber.h"
#include "state.h"

SimPosition sim_position;

namespace sim {
namespace {

constexpr size_t STACK_BYTES = 512 * 1024;
constexpr size_t GUARD_BYTES = 64 * 1024;
constexpr unsigned NOBODY = ~0u;
const char END[] = "the kernel's end";
const char BARRIER[] = "a barrier";

struct Stop {
  const char *what;
  int line;
  bool operator!=(const Stop &other) const { return what != other.what || line != other.line; }
};

struct Report {
  int line;
  char message[508];
};

void (*kernel)(const uint64_t *);
const uint64_t *arguments;
Report *report;
bool faulted;

char *stacks;
Context launcher, discarded, contexts[MAX_THREADS];
unsigned started;  // threads of this block below this number have a stack
Stop warp_stop, block_stop;
void *requests[WARP];

[[noreturn]] void diverged(Stop here, unsigned other, Stop there) {
  if (here.what == END)
    fault(there.line, "divergent barrier: thread %u waits at %s, but this thread has ended", other,
          there.what);
  if (there.what == END)
    fault(here.line, "divergent barrier: this thread waits at %s, but thread %u has ended",
          here.what, other);
  fault(here.line, "divergent barrier: this thread waits at %s, but thread %u at %s on line %d",
        here.what, other, there.what, there.line);
}

// Notes where the current thread stopped, and returns the thread to run next.
unsigned successor(Stop stop, Exchange exchange) {
  unsigned thread = sim_position.thread, first = thread & ~(WARP - 1);
  bool last = thread + 1 == sim_position.threads;
  if (thread == first) warp_stop = stop;
  if (stop != warp_stop) diverged(stop, first, warp_stop);
  if (thread + 1 < first + WARP && !last) return thread + 1;

  if (counts) tally_warp();
  if (exchange) {
    if (thread + 1 < first + WARP) fault(stop.line, "%s needs a whole warp", stop.what);
    exchange(requests);
    return first;
  }
  if (first == 0) block_stop = stop;
  if (stop != block_stop) diverged(stop, 0, block_stop);
  if (!last) return thread + 1;
  if (stop.what == END) return NOBODY;
  order_block();
  return 0;
}

void run_threads();

void resume(unsigned thread, Context *from) {
  sim_position.thread = thread;
  if (thread == started) {
    // Stacks whose tops are a power of two apart would all fall in the same cache sets.
    size_t stagger = thread % 64 * 448;
    char *stack = stacks + thread * STACK_BYTES;
    make_context(&contexts[thread], stack, STACK_BYTES - stagger, run_threads);
  }
  if (from != &contexts[thread]) switch_context(from, &contexts[thread]);
}

void run_threads() {
  unsigned next = sim_position.thread;
  while (next == started) {
    sim_position.thread = started++;
    kernel(arguments);
    next = successor({END, 0}, nullptr);
  }
  if (next == NOBODY) switch_context(&discarded, &launcher);
  resume(next, &discarded);
}

void wait(Stop stop, Exchange exchange) {
  Context *mine = &contexts[sim_position.thread];
  resume(successor(stop, exchange), mine);
}

bool map_stacks() {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void *memory = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) return false;
  stacks = static_cast<char *>(memory);
  for (unsigned i = 0; i < MAX_THREADS; ++i)
    mprotect(stacks + i * STACK_BYTES, GUARD_BYTES, PROT_NONE);
  return true;
}

const char *refusal(uint64_t blocks, uint64_t threads, uint64_t shared_bytes) {
  if (blocks < 1 || blocks > INT32_MAX) return "a grid has from 1 to 2^31 - 1 blocks";
  if (threads < 1 || threads > MAX_THREADS) return "a block has from 1 to 1024 threads";
  if (shared_bytes > MAX_SHARED_BYTES) return "a block has at most 227 KiB of shared memory";
  if (!stacks && !map_stacks()) return "the simulator has no address space for its stacks";
  return nullptr;
}

}  // namespace

void fault(int line, const char *format, ...) {
  va_list values;
  va_start(values, format);
  char problem[400];
  vsnprintf(problem, sizeof problem, format, values);
  va_end(values);
  snprintf(report->message, sizeof report->message, "%s (block %u, thread %u)", problem,
           sim_position.block, sim_position.thread);
  report->line = line;
  faulted = true;
  switch_context(&discarded, &launcher);
  __builtin_unreachable();
}

void meet_warp(const char *instruction, int line, void *request, Exchange exchange) {
  requests[sim_position.thread % WARP] = request;
  wait({instruction, line}, exchange);
}

// Returns whether the kernel ran to its end; if not, `out` says why.
SIM_EXPORT bool sim_launch(void (*entry)(const uint64_t *), const uint64_t *values, uint64_t blocks,
                           uint64_t threads, uint64_t shared_bytes, Counts *by_line, void *out) {
  kernel = entry, arguments = values, counts = by_line;
  report = static_cast<Report *>(out);
  if (const char *problem = refusal(blocks, threads, shared_bytes)) {
    report->line = 0;
    snprintf(report->message, sizeof report->message, "%s", problem);
    return false;
  }
  sim_position.blocks = blocks, sim_position.threads = threads;
  faulted = false;
  drop_records();
  begin_launch(shared_bytes);
  // Odd blocks run first, so that a block has run both before and after some neighbour.
  for (uint64_t turn = 0; turn < blocks && !faulted; ++turn) {
    sim_position.block = turn < blocks / 2 ? 2 * turn + 1 : 2 * (turn - blocks / 2);
    started = 0;
    begin_block();
    drop_products();
    resume(0, &launcher);
  }
  return !faulted;
}

}  // namespace sim

void sim_barrier(int line) { sim::wait({sim::BARRIER, line}, nullptr); }
