// What the parts of the simulator share. One launch runs at a time, one cluster at a time. Most
// kernels have clusters of one block.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "machine.h"

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))
#define SIM_HOT inline __attribute__((always_inline))

namespace sim {

constexpr unsigned WARP = 32;
constexpr unsigned MAX_THREADS = 1024, MAX_WARPS = MAX_THREADS / WARP;  // of a cluster
constexpr unsigned MAX_BLOCKS = 2, MAX_MBARRIERS = 64;                  // the same
constexpr unsigned MAX_SHARED_BYTES = 227 * 1024;                       // of a block: Hopper's

// Totals for one line of the source. A launch is given an array of them, or null not to count.
struct Counts {
  uint64_t sectors_read, sectors_written, shared_requests, bank_conflicts;
};

// threads.cpp

extern unsigned self, rank;  // the numbers in the cluster of the running thread and of its block
extern unsigned cluster_blocks, block_warps;

// Abandons the launch.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fault(int line, const char *format, ...);

// Waits for the whole warp, then calls `exchange` once with each lane's `request`.
using Exchange = void (*)(void *const *requests);
void meet_warp(const char *instruction, int line, void *request, Exchange exchange);

// For an instruction that a warp does once: the request, in which all its lanes must agree.
template <class Request> const Request &uniform(void *const *requests) {
  const Request &first = *static_cast<const Request *>(requests[0]);
  for (unsigned lane = 1; lane < WARP; ++lane)
    if (memcmp(&first, requests[lane], sizeof first))
      fault(first.line, "lanes 0 and %u give different operands to a warp's instruction", lane);
  return first;
}

// From an exchange: other warps run until `try_finish` succeeds. If none can, `give_up` faults.
struct Wait {
  bool (*try_finish)(const void *request);
  void (*give_up)(const void *request);
  const void *request;
};
void hold_warp(Wait wait);

// order.cpp

// An agent is a warp, or an mbarrier, which stands for the tensor copies that it tracks.
constexpr unsigned AGENTS = MAX_WARPS + MAX_MBARRIERS;

// A vector clock: what each agent did before the time given for it has happened before now.
struct Clock {
  uint32_t known[AGENTS];
  void join(const Clock &other) {
    for (unsigned i = 0; i < AGENTS; ++i) known[i] = std::max(known[i], other.known[i]);
  }
};

struct Stamp {
  uint32_t time;
  uint16_t thread;  // in the cluster; for an mbarrier, its agent times WARP
  uint16_t line;    // modulo 2^16; only for messages
};

extern uint32_t ticks, cluster_start, last_cluster_barrier, last_barrier[MAX_BLOCKS];
extern Clock clocks[MAX_WARPS];

inline Clock &own_clock() { return clocks[self / WARP]; }
inline Stamp now(int line) { return {ticks, uint16_t(self), uint16_t(line)}; }
inline bool is_known(Stamp stamp) { return stamp.time < own_clock().known[stamp.thread / WARP]; }
// Whether an earlier access could still be under way on a GPU.
inline bool concurrent(Stamp stamp) { return stamp.thread != self && !is_known(stamp); }

void begin_clocks();
void order_warp();                               // the running warp's lanes have met
void order_warps(unsigned first, unsigned end);  // these warps have passed a barrier

// shared_memory.cpp

void begin_shared_memory(unsigned bytes);  // of a launch
void abandon_copies();
void forget_shared_times();
// A block's shared memory, and which of its granules it has written.
struct SharedImage {
  std::vector<char> bytes, is_written;
  unsigned granule_shift;
};
void save_shared(SharedImage &image);
void restore_shared(const SharedImage &image);  // as if the block had just written it
// Offsets are into a block's shared memory.
unsigned shared_offset(const void *address);
// The tensor cores read these 16 bytes for a warpgroup.
const uint16_t *read_for_group(unsigned offset, int line);
// The copy engine overwrites these 16 bytes of a block. They are readable once `stamp` is known.
char *write_for_engine(unsigned block, unsigned offset, Stamp stamp);
// Keeps ordinary accesses off the 8 bytes of an mbarrier, or lets them in again.
void reserve_shared(unsigned block, unsigned offset, int line);
void release_shared(unsigned block, unsigned offset);

// memory.cpp

void begin_device_memory();  // of a launch
// The address of an access that lies inside its buffer and is aligned.
SIM_HOT char *locate(const char *space, const void *base, long count, long index, int element,
                     int lanes, int line) {
  if (index < 0 || index + lanes > count)
    fault(line, "%s access out of bounds: %d at index %ld of %ld elements", space, lanes, index,
          count);
  char *address = const_cast<char *>(static_cast<const char *>(base)) + index * element;
  int bytes = std::min(element * lanes, 16);
  if (int excess = reinterpret_cast<uintptr_t>(address) & (bytes - 1))
    fault(line, "misaligned %s access: %d bytes at %d past a multiple of that", space, bytes,
          excess);
  return address;
}

// Checks up to 16 bytes for races, and stamps them if they are written.
void touch_global(const char *address, int element, int bytes, int line, bool write);

// warpgroup.cpp

void begin_warpgroups();
void end_warpgroups();

// mbarriers.cpp

void drop_mbarriers();
void end_mbarriers();
// A copy of `bytes` will count on the current phase of an mbarrier. Gives the stamp of its writes.
Stamp track_copy(unsigned block, unsigned offset, int bytes, int line);

// tensor_copies.cpp

void drop_tensor_maps();

// counts.cpp

enum class Access : uint8_t { GLOBAL_READ, GLOBAL_WRITE, SHARED };
constexpr unsigned SECTOR_BYTES = 32;
extern Counts *counts;
void record(Access access, uintptr_t address, unsigned bytes, int line);
void tally_warp();  // the current warp has converged: turns its records into counts
void drop_records();

}  // namespace sim
