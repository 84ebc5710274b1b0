// Runs the threads of a launch.
//
// The lanes of a warp take turns, each running until it stops: at a warp instruction, at a barrier
// or at the kernel's end. All 32 must stop at the same place. After a warp instruction the same
// warp goes round again, unless that makes it wait; otherwise the next warp that can run does. A
// block's warps must all stop at the same barrier, and a cluster's blocks run together.
// A thread that ends hands its stack to the next, so a kernel that never waits never switches.
// At the grid's barrier a block is suspended, until all the others have got there.
#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>

#include "fiber.h"
#include "state.h"
#include "suspended.h"

SimPosition sim_position;

namespace sim {

unsigned self, rank, cluster_blocks, block_warps;

namespace {

constexpr size_t STACK_BYTES = 512 * 1024;
constexpr size_t GUARD_BYTES = 64 * 1024;
constexpr unsigned NOBODY = ~0u;
const char END[] = "the kernel's end";
const char BARRIER[] = "a barrier";
const char CLUSTER_BARRIER[] = "the cluster's barrier";
const char GRID_BARRIER[] = "the grid's barrier";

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
unsigned first_block;  // of this cluster
unsigned started;      // threads of this cluster below this number have a stack
void *requests[WARP];
bool is_cooperative;
char *lowest[MAX_THREADS];  // what a thread at the grid's barrier uses of its stack

struct Warp {
  enum { RUNNING, HELD, PARKED } state;  // parked at a barrier or at the end
  Stop stop;
  Wait wait;
} warps[MAX_WARPS];

void enter(unsigned thread) {
  self = thread, rank = thread >= sim_position.threads;
  sim_position.thread = thread - rank * sim_position.threads;
  sim_position.block = first_block + rank;
}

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

void release(unsigned first, unsigned end, const char *barrier) {
  order_warps(first, end);
  for (Warp *warp = warps + first; warp != warps + end; ++warp)
    if (warp->stop.what == barrier) warp->state = Warp::RUNNING;
}

// The running warp has reached a barrier or the end. The cluster's barrier does not wait for warps
// that have ended, and may be reached on different lines.
void park(Warp &warp) {
  warp.state = Warp::PARKED;
  unsigned first = rank * block_warps, alike = 0, all = cluster_blocks * block_warps;
  for (unsigned i = 0; i < block_warps && warp.stop.what != CLUSTER_BARRIER; ++i) {
    Warp &other = warps[first + i];
    if (other.state != Warp::PARKED || other.stop.what == CLUSTER_BARRIER) continue;
    if (warp.stop != other.stop) diverged(warp.stop, i * WARP, other.stop);
    ++alike;
  }
  if (warp.stop.what == BARRIER) {
    if (alike < block_warps) return;
    release(first, first + block_warps, BARRIER);
    last_barrier[rank] = ticks;
    return;
  }
  auto is_there = [](Warp &each) { return each.state == Warp::PARKED && each.stop.what != BARRIER; };
  auto waits = [](Warp &each) { return each.stop.what == CLUSTER_BARRIER; };
  if (std::all_of(warps, warps + all, is_there) && std::any_of(warps, warps + all, waits)) {
    release(0, all, CLUSTER_BARRIER);
    last_cluster_barrier = ticks;
    std::fill_n(last_barrier, MAX_BLOCKS, ticks);
  }
}

// The first thread of the next warp that can run, or NOBODY once all have ended or wait for the grid.
unsigned next_warp() {
  unsigned all = cluster_blocks * block_warps, last = self / WARP;
  for (unsigned turn = 1; turn <= all; ++turn) {
    unsigned number = (last + turn) % all;
    Warp &warp = warps[number];
    if (warp.state == Warp::HELD) {
      enter(number * WARP);
      if (warp.wait.try_finish(warp.wait.request)) warp.state = Warp::RUNNING;
    }
    if (warp.state == Warp::RUNNING) return number * WARP;
  }
  for (auto state : {Warp::HELD, Warp::PARKED})
    for (unsigned number = 0; number < all; ++number) {
      Warp &warp = warps[number];
      if (warp.state != state || warp.stop.what == END || warp.stop.what == GRID_BARRIER) continue;
      enter(number * WARP);
      if (state == Warp::HELD) warp.wait.give_up(warp.wait.request);
      fault(warp.stop.line, "deadlock: this waits at %s, and others at another", warp.stop.what);
    }
  return NOBODY;
}

// Notes where the current thread stopped, and returns the thread to run next.
unsigned successor(Stop stop, Exchange exchange) {
  unsigned first = self & ~(WARP - 1);
  Warp &warp = warps[self / WARP];
  if (self == first) warp.stop = stop;
  if (stop != warp.stop) diverged(stop, sim_position.thread & ~(WARP - 1), warp.stop);
  if (self + 1 < first + WARP && sim_position.thread + 1 < sim_position.threads) return self + 1;

  if (counts) tally_warp();
  if (!exchange) {
    park(warp);
  } else {
    if (self + 1 < first + WARP) fault(stop.line, "%s needs a whole warp", stop.what);
    exchange(requests);
  }
  return exchange && warp.state == Warp::RUNNING ? first : next_warp();
}

void run_threads();

// Stacks whose tops are a power of two apart would all fall in the same cache sets.
char *stack_top(unsigned thread) { return stacks + (thread + 1) * STACK_BYTES - thread % 64 * 448; }

void resume(unsigned thread, Context *from) {
  enter(thread);
  if (thread == started) {
    char *stack = stacks + thread * STACK_BYTES;
    make_context(&contexts[thread], stack, stack_top(thread) - stack, run_threads);
  }
  if (from != &contexts[thread]) switch_context(from, &contexts[thread]);
}

void run_threads() {
  unsigned next = self;
  while (next == started) {
    enter(started++);
    kernel(arguments);
    next = successor({END, 0}, nullptr);
  }
  if (next == NOBODY) {
    end_mbarriers();
    end_warpgroups();
    switch_context(&discarded, &launcher);
  }
  resume(next, &discarded);
}

void wait(Stop stop, Exchange exchange) {
  Context *mine = &contexts[self];
  unsigned next = successor(stop, exchange);
  next == NOBODY ? switch_context(mine, &launcher) : resume(next, mine);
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

const char *refusal(uint64_t blocks, uint64_t cluster, uint64_t threads, uint64_t shared_bytes) {
  if (blocks < 1 || blocks > INT32_MAX) return "a grid has from 1 to 2^31 - 1 blocks";
  if (threads < 1 || threads > MAX_THREADS) return "a block has from 1 to 1024 threads";
  if (cluster < 1 || cluster > MAX_BLOCKS || blocks % cluster)
    return "a cluster has 1 or 2 blocks, and a grid has whole clusters";
  if (cluster > 1 && (threads % WARP || cluster * threads > MAX_THREADS))
    return "a simulated cluster has whole warps, and at most 1024 threads";
  if (is_cooperative && cluster > 1) return "a simulated cooperative launch has no clusters";
  if (shared_bytes > MAX_SHARED_BYTES) return "a block has at most 227 KiB of shared memory";
  if (!stacks && !map_stacks()) return "the simulator has no address space for its stacks";
  return nullptr;
}

void suspend(SuspendedBlock &block) {
  block.threads.resize(sim_position.threads);
  for (unsigned thread = 0; thread < sim_position.threads; ++thread) {
    SuspendedThread &saved = block.threads[thread];
    saved.context = contexts[thread], saved.lowest = lowest[thread];
    saved.stack.assign(saved.lowest, stack_top(thread));
  }
  save_shared(block.shared);
}

void restore(const SuspendedBlock &block) {
  for (const SuspendedThread &saved : block.threads) {
    std::copy(saved.stack.begin(), saved.stack.end(), saved.lowest);
    contexts[started++] = saved.context;
  }
  restore_shared(block.shared);
  order_warps(0, block_warps);
  last_barrier[0] = ticks;
}

void run_cluster(unsigned number, const SuspendedBlock *suspended = nullptr) {
  first_block = number * cluster_blocks, started = 0;
  std::fill_n(warps, cluster_blocks * block_warps, Warp{});
  begin_clocks();
  begin_warpgroups();
  if (suspended) restore(*suspended);
  resume(0, &launcher);
  abandon_copies();
  drop_mbarriers();
  drop_tensor_maps();
}

// Odd clusters run first, so that each has run both before and after some neighbour.
unsigned cluster_in_turn(unsigned turn, unsigned all) {
  return turn < all / 2 ? 2 * turn + 1 : 2 * (turn - all / 2);
}

// Takes each block in turn to the grid's next barrier, or to its end.
void run_cooperatively(unsigned all) {
  std::vector<SuspendedBlock> blocks(all);
  for (bool is_first = true;; is_first = false) {
    Stop common{};
    for (unsigned turn = 0; turn < all; ++turn) {
      unsigned number = cluster_in_turn(turn, all);
      run_cluster(number, is_first ? nullptr : &blocks[number]);
      if (faulted) return;
      Stop stop = warps[0].stop;
      if (turn == 0) common = stop;
      if (stop != common) {
        snprintf(report->message, sizeof report->message,
                 "divergent barrier: block %u is at %s, but block %u at %s elsewhere", number,
                 stop.what, cluster_in_turn(0, all), common.what);
        report->line = stop.what == END ? common.line : stop.line, faulted = true;
        return;
      }
      if (stop.what == GRID_BARRIER) suspend(blocks[number]);
    }
    if (common.what == END) return;
    begin_device_memory();  // all that was written is now visible to every block
  }
}

void meet_grid(int line) {
  if (!is_cooperative) fault(line, "the grid's barrier needs a cooperative launch");
  constexpr size_t FRAMES_BELOW = 512;  // bytes for `wait` and `switch_context`
  lowest[self] = static_cast<char *>(__builtin_frame_address(0)) - FRAMES_BELOW;
  wait({GRID_BARRIER, line}, nullptr);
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

void hold_warp(Wait wait) {
  if (!wait.try_finish(wait.request)) warps[self / WARP].state = Warp::HELD;
  warps[self / WARP].wait = wait;
}

// Returns whether the kernel ran to its end; if not, `out` says why.
SIM_EXPORT bool sim_launch(void (*entry)(const uint64_t *), const uint64_t *values, uint64_t blocks,
                           uint64_t cluster, uint64_t threads, uint64_t shared_bytes,
                           uint64_t cooperative, Counts *by_line, void *out) {
  kernel = entry, arguments = values, counts = by_line, is_cooperative = cooperative;
  report = static_cast<Report *>(out);
  if (const char *problem = refusal(blocks, cluster, threads, shared_bytes)) {
    report->line = 0;
    snprintf(report->message, sizeof report->message, "%s", problem);
    return false;
  }
  sim_position.blocks = blocks, sim_position.threads = threads;
  faulted = false;
  drop_records();
  cluster_blocks = cluster, block_warps = (threads + WARP - 1) / WARP;
  if (ticks > INT32_MAX) ticks = 0, forget_shared_times();
  begin_shared_memory(shared_bytes);
  begin_device_memory();
  if (is_cooperative) {
    run_cooperatively(blocks);
  } else {
    for (uint64_t turn = 0, all = blocks / cluster; turn < all && !faulted; ++turn)
      run_cluster(cluster_in_turn(turn, all));
  }
  return !faulted;
}

}  // namespace sim

void sim_barrier(int line) { sim::wait({sim::BARRIER, line}, nullptr); }
void sim_cluster_barrier(int line) { sim::wait({sim::CLUSTER_BARRIER, line}, nullptr); }
void sim_grid_barrier(int line) { sim::meet_grid(line); }
void sim_warp_barrier(int line) {
  sim::meet_warp("a warp's barrier", line, nullptr, [](void *const *) { sim::order_warp(); });
}
