// Runs a plan's steps on a pool of threads. executor.py encodes the steps.
//
// A launch gives each worker a contiguous share of its tasks, the same share every time, so that
// data stays in that worker's cache. A worker takes its share from the front, then steals from the
// back of others. The launch ends when all tasks are done, not when all workers have turned up, so
// a worker that is asleep or descheduled delays nobody.

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

// The little that is needed of Python's stable ABI, so that its headers need not be installed.
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *state);
int PyErr_CheckSignals(void);
void *PyObject_CallFunction(void *callable, const char *format, ...);
void Py_DecRef(void *object);

enum { MAX_WORKERS = 1024, MAX_DEPTH = 64, NEIGHBOURS = 8, SLOT_SHIFT = 44 };
enum { COPY_TASK_BYTES = 1 << 18, STACK_BYTES = 8 << 20 };
enum { YIELD_AFTER_NS = 20000, SLEEP_AFTER_NS = 500000, POLL_EVERY_NS = 50000000 };
enum { POLL_EVERY_STEPS = 256 };

#ifndef CLOCK_MONOTONIC_COARSE
#define CLOCK_MONOTONIC_COARSE CLOCK_MONOTONIC
#endif
#define OWN_CACHE_LINES __attribute__((aligned(128)))

typedef void Kernel(const uint64_t *table, const uint64_t *refs, int64_t task, int64_t worker);

typedef struct { double seconds, launches; } Tally;

// One call of a compiled function.
typedef struct {
  const uint64_t *table;
  int64_t threads;
  void *host_step;  // a Python callable, for the steps that are not native
  Tally *tallies;   // for each kernel, if the call is profiled
  void *python;     // the thread's state while it has let go of the interpreter
  int64_t next_poll;
  int stopped;  // a Python exception is set
  const void *tested;  // what the next WHILE or SWITCH reads
  int64_t iterations[MAX_DEPTH];
} Call;

static struct {
  // A worker reads the job only while it holds a task, and so while the job cannot change.
  struct OWN_CACHE_LINES {
    Kernel *kernel;
    const uint64_t *table, *refs;
    int64_t first_task, workers;
  } job;
  struct OWN_CACHE_LINES { _Atomic int64_t count; } unfinished, sleepers;
  struct OWN_CACHE_LINES { _Atomic uint64_t tasks; } shares[MAX_WORKERS];  // end << 32 | next
  _Atomic int taken;
  int64_t started;  // threads, the caller's not counted
} pool;

static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake_up = PTHREAD_COND_INITIALIZER;

static int64_t now(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// One turn of a busy wait that began at `*since` (0 at first). False once it is time to sleep.
static int spin(int64_t *since) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
  int64_t time = now(CLOCK_MONOTONIC);
  if (!*since) *since = time;
  if (time - *since > YIELD_AFTER_NS) sched_yield();
  return time - *since < SLEEP_AFTER_NS;
}

// Lets Python run its signal handlers now and then, so that Ctrl-C stops a long call.
static void poll_signals(Call *call) {
  if (call->stopped || now(CLOCK_MONOTONIC_COARSE) < call->next_poll) return;
  PyEval_RestoreThread(call->python);
  call->stopped = PyErr_CheckSignals() != 0;
  call->python = PyEval_SaveThread();
  call->next_poll = now(CLOCK_MONOTONIC_COARSE) + POLL_EVERY_NS;
}

static int has_tasks(uint64_t share) { return (uint32_t)share < share >> 32; }

// Takes the first or the last task of a share. Gives -1 if it is empty.
static int64_t claim(int64_t owner, int last) {
  _Atomic uint64_t *tasks = &pool.shares[owner].tasks;
  uint64_t share = atomic_load_explicit(tasks, memory_order_relaxed);
  while (has_tasks(share))
    if (atomic_compare_exchange_weak(tasks, &share, last ? share - (1ULL << 32) : share + 1))
      return last ? (int64_t)(share >> 32) - 1 : (uint32_t)share;
  return -1;
}

// Runs what is left of `owner`'s share, and counts it. Only the caller's thread passes `call`.
static int64_t drain(int64_t owner, int64_t worker, Call *call) {
  int64_t done = 0;
  for (int64_t task; (task = claim(owner, owner != worker)) >= 0; done++) {
    if (call && call->stopped) continue;
    pool.job.kernel(pool.job.table, pool.job.refs, pool.job.first_task + task, worker);
    if (call) poll_signals(call);
  }
  return done;
}

static void await_share(int64_t worker) {
  _Atomic uint64_t *tasks = &pool.shares[worker].tasks;
  for (int64_t since = 0; !has_tasks(atomic_load_explicit(tasks, memory_order_relaxed));) {
    if (spin(&since)) continue;
    pthread_mutex_lock(&sleep_lock);
    pool.sleepers.count++;
    if (!has_tasks(*tasks)) pthread_cond_wait(&wake_up, &sleep_lock);
    pthread_mutex_unlock(&sleep_lock);
    since = 0;
  }
}

static void *work(void *argument) {
  int64_t worker = (intptr_t)argument;
  for (;;) {
    await_share(worker);
    int64_t done = drain(worker, worker, NULL);
    // Tasks that are done but not yet reported hold the launch open while this worker steals.
    if (!done) continue;
    int64_t workers = pool.job.workers;
    for (int64_t step = 1; step < workers && step <= NEIGHBOURS; step++)
      done += drain((worker + step) % workers, worker, NULL);
    atomic_fetch_sub_explicit(&pool.unfinished.count, done, memory_order_release);
  }
  return NULL;
}

// Gives the number of workers to be had, which is less than `wanted` if the system refuses threads.
static int64_t start_workers(int64_t wanted) {
  if (pool.started + 1 >= wanted) return wanted;
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread;
  while (pool.started + 1 < wanted &&
         !pthread_create(&thread, &attributes, work, (void *)(intptr_t)(pool.started + 1)))
    pool.started++;
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool.started + 1;
}

static void share_out(Call *call, int64_t tasks, int64_t workers) {
  pool.job.workers = workers;
  atomic_store_explicit(&pool.unfinished.count, tasks, memory_order_relaxed);
  for (int64_t worker = workers - 1; worker >= 0; worker--) {
    uint64_t first = tasks * worker / workers, end = tasks * (worker + 1) / workers;
    atomic_store_explicit(&pool.shares[worker].tasks, end << 32 | first, memory_order_release);
  }
  atomic_thread_fence(memory_order_seq_cst);
  if (pool.sleepers.count) {
    pthread_mutex_lock(&sleep_lock);
    pool.sleepers.count = 0;
    pthread_cond_broadcast(&wake_up);
    pthread_mutex_unlock(&sleep_lock);
  }
  int64_t done = 0;
  for (int64_t owner = 0; owner < workers; owner++) done += drain(owner, 0, call);
  int64_t since = 0;
  while (atomic_load_explicit(&pool.unfinished.count, memory_order_acquire) != done)
    if (!spin(&since)) nanosleep(&(struct timespec){0, 20000}, NULL);
}

static void launch(Call *call, Kernel *kernel, const uint64_t *refs, int64_t tasks) {
  int64_t workers = tasks < call->threads ? tasks : call->threads;
  // While another call has the pool, this one works alone. The tasks, and so the bits, are equal.
  if (workers <= 1 || atomic_exchange(&pool.taken, 1)) {
    for (int64_t task = 0; task < tasks && !call->stopped; task++) {
      kernel(call->table, refs, task, 0);
      poll_signals(call);
    }
    return;
  }
  workers = start_workers(workers < MAX_WORKERS ? workers : MAX_WORKERS);
  pool.job.kernel = kernel;
  pool.job.table = call->table;
  pool.job.refs = refs;
  for (int64_t first = 0; first < tasks && !call->stopped; first += INT32_MAX) {
    pool.job.first_task = first;
    share_out(call, tasks - first < INT32_MAX ? tasks - first : INT32_MAX, workers);
  }
  atomic_store_explicit(&pool.taken, 0, memory_order_release);
}

static char *address(const uint64_t *table, uint64_t ref) {
  return (char *)table[ref >> SLOT_SHIFT] + (ref & ((1ULL << SLOT_SHIFT) - 1));
}

// refs: source, destination, bytes
static void copy(const uint64_t *table, const uint64_t *refs, int64_t task, int64_t worker) {
  uint64_t start = task * COPY_TASK_BYTES, left = refs[2] - start;
  memcpy(address(table, refs[1]) + start, address(table, refs[0]) + start,
         left < COPY_TASK_BYTES ? left : COPY_TASK_BYTES);
}

// TEST finds the address for the WHILE or the SWITCH that follows it.
enum { LAUNCH, COPY, HOST, TEST, LOOP, WHILE, SWITCH };

// A step's words. They are followed by `ref_count` refs, and then the moves.
typedef struct {
  int64_t kind, words;  // all of this step's
  int64_t count;        // of tasks
  int64_t number;       // of the kernel or the host step
  Kernel *kernel;
  int64_t ref_count;
  uint64_t rest[];
} Step;

// A loop's words. They are followed by its body, and then by the steps that run once after it.
typedef struct {
  int64_t kind, words;
  int64_t limit, body_words;
  int64_t failure;     // the error word for a WHILE that is still true at its limit
  int64_t is_careful;  // whether a WHILE ends once a check has failed, since it may not otherwise
  uint64_t rest[];
} Loop;

// The words of a switch. Branch `k` runs from word `starts[k]` of them up to `starts[k + 1]`.
typedef struct {
  int64_t kind, words;
  int64_t index_bytes, count;
  int64_t starts[];
} Switch;

typedef struct { int64_t ref, depth, stride, swap; } Move;

static void perform(Call *call, const Step *step, const uint64_t *refs) {
  if (step->kind == HOST) {
    PyEval_RestoreThread(call->python);
    void *none = PyObject_CallFunction(call->host_step, "LKK", (long long)step->number,
                                       address(call->table, refs[0]), address(call->table, refs[1]));
    call->stopped = !none;
    Py_DecRef(none);
    call->python = PyEval_SaveThread();
  } else if (step->kind == TEST) {
    call->tested = address(call->table, refs[0]);
  } else if (step->kind == COPY) {
    launch(call, copy, refs, (refs[2] + COPY_TASK_BYTES - 1) / COPY_TASK_BYTES);
  } else {
    launch(call, step->kernel, refs, step->count);
  }
}

static void perform_moved(Call *call, const Step *step, const Move *move, const Move *end) {
  uint64_t refs[step->ref_count];
  memcpy(refs, step->rest, sizeof refs);
  for (; move < end; move++) {
    int64_t i = call->iterations[move->depth];
    refs[move->ref] += i * move->stride + (i & 1) * move->swap;
  }
  perform(call, step, refs);
}

static void walk(Call *call, const uint64_t *words, const uint64_t *end, int depth);

static int goes_on(Call *call, const Loop *loop, const uint8_t *condition, int64_t i) {
  if (loop->kind == LOOP) return i < loop->limit;
  uint32_t *error = (uint32_t *)call->table[0];
  if (!*condition || (*error && loop->is_careful)) return 0;
  if (i == loop->limit && !*error) *error = loop->failure;
  return i < loop->limit;
}

static void repeat(Call *call, const Loop *loop, const uint64_t *end, int depth) {
  const uint8_t *condition = call->tested;
  const uint64_t *after = loop->rest + loop->body_words;
  int64_t *i = &call->iterations[depth];
  for (*i = 0; !call->stopped && goes_on(call, loop, condition, *i); ++*i) {
    walk(call, loop->rest, after, depth + 1);
    if (*i % POLL_EVERY_STEPS == 0) poll_signals(call);  // the body may have launched nothing
  }
  walk(call, after, end, depth + 1);
}

static void choose(Call *call, const Switch *branches, int depth) {
  int64_t k = branches->index_bytes == 1 ? *(const uint8_t *)call->tested
                                         : *(const int32_t *)call->tested;
  k = k < 0 ? 0 : k < branches->count ? k : branches->count - 1;
  const uint64_t *words = (const uint64_t *)branches;
  walk(call, words + branches->starts[k], words + branches->starts[k + 1], depth);
}

static void act(Call *call, const Step *step, const uint64_t *end) {
  int is_timed = call->tallies && step->kind != TEST;
  int64_t start = is_timed ? now(CLOCK_MONOTONIC) : 0;
  const uint64_t *moves = step->rest + step->ref_count;
  if (moves == end)
    perform(call, step, step->rest);
  else
    perform_moved(call, step, (const Move *)moves, (const Move *)end);
  if (is_timed) {
    call->tallies[step->number].seconds += (now(CLOCK_MONOTONIC) - start) * 1e-9;
    call->tallies[step->number].launches++;
  }
}

static void walk(Call *call, const uint64_t *words, const uint64_t *end, int depth) {
  while (words < end && !call->stopped) {
    const Step *step = (const Step *)words;
    words += step->words;
    if (step->kind < LOOP)
      act(call, step, words);
    else if (step->kind == SWITCH)
      choose(call, (const Switch *)step, depth);
    else
      repeat(call, (const Loop *)step, words, depth);
  }
}

// `program` is the number of threads, the number of words that follow, and the steps. It is
// called holding Python's lock, and returns with an exception set if it was stopped.
void backlit_run(const uint64_t *program, const uint64_t *table, void *host_step, Tally *tallies) {
  Call call;
  call.table = table;
  call.threads = program[0];
  call.host_step = host_step;
  call.tallies = tallies;
  call.next_poll = now(CLOCK_MONOTONIC_COARSE) + POLL_EVERY_NS;
  call.stopped = 0;
  call.tested = NULL;
  call.python = PyEval_SaveThread();
  walk(&call, program + 2, program + 2 + program[1], 0);
  PyEval_RestoreThread(call.python);
}

// Threads do not survive a fork. The child starts its own at its first launch.
static void forget_workers(void) {
  memset(&pool, 0, sizeof pool);
  sleep_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  wake_up = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void) {
  pthread_atfork(NULL, NULL, forget_workers);
}
