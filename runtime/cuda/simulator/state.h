// What the parts of the simulator share. One launch runs at a time, one block at a time.
#pragma once
#include <cstdint>
#include <cstring>

#include "machine.h"

#define SIM_EXPORT extern "C" __attribute__((visibility("default")))

namespace sim {

constexpr unsigned WARP = 32;
constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned MAX_SHARED_BYTES = 227 * 1024;  // Hopper's

// Totals for one line of the source. A launch is given an array of them, or null not to count.
struct Counts {
  uint64_t sectors_read, sectors_written, shared_requests, bank_conflicts;
};

// threads.cpp

// Abandons the launch.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fault(int line, const char *format, ...);

// Waits for the whole warp, then calls `exchange` once with each lane's `request`.
using Exchange = void (*)(void *const *requests);
void meet_warp(const char *instruction, int line, void *request, Exchange exchange);

// memory.cpp

void begin_launch(unsigned shared_bytes);
void begin_block();
void order_block();  // the block passed a barrier

// The tensor cores read these 16 bytes, at this distance into shared memory, for a warpgroup.
const uint16_t *read_for_group(unsigned offset, int line);
unsigned shared_offset(const void *address);

// warpgroup.cpp

void drop_products();

// counts.cpp

enum class Access : uint8_t { GLOBAL_READ, GLOBAL_WRITE, SHARED };
extern Counts *counts;
void record(Access access, uintptr_t address, unsigned bytes, int line);
void tally_warp();  // the current warp has converged: turns its records into counts
void drop_records();

}  // namespace sim
