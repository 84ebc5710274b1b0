// Device and shared memory, and the checks on every access to them.
//
// A clock ticks at every block and barrier, and each access is stamped with it. Two accesses
// by different threads are ordered if the first is older than the block's last barrier.
// So a race is found from the stamps, whatever order the threads happen to run in.
#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "state.h"

namespace sim {
namespace {

uint32_t ticks, block_start;

struct Stamp {
  uint32_t time;
  uint16_t thread;
  uint16_t line;  // modulo 2^16; only for messages
};

// The thread of a read that stands for several readers.
constexpr uint16_t SEVERAL = MAX_THREADS;
constexpr uint32_t IN_FLIGHT = UINT32_MAX;  // the time of an asynchronous copy's write

Stamp now(int line) { return {ticks, uint16_t(sim_position.thread), uint16_t(line)}; }

// Whether an earlier access by this block could still be under way on a GPU.
inline bool concurrent(Stamp stamp) {
  return stamp.time >= ticks && stamp.thread != sim_position.thread;
}

inline char *locate(const char *space, const void *base, long count, long index, int element,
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

// Shared memory has a cell for each granule, the size of the smallest element kept there.

struct Cell {
  Stamp write, read;
};

alignas(1024) char shared[MAX_SHARED_BYTES];
Cell cells[MAX_SHARED_BYTES];
// For each 16 bytes, the time at which several threads had read them all. Until the next barrier
// they cannot be written, so further reads, which are most of a matmul's, need no checks.
uint32_t common_since[MAX_SHARED_BYTES / 16];
unsigned shared_size, granule_shift;
// For each thread, the time of its first write since it last published, if there is one.
uint32_t unpublished[MAX_THREADS];

inline void note_write() {
  if (uint32_t &first = unpublished[sim_position.thread]; first < block_start) first = ticks;
}

struct Cells {
  Cell *first, *last;
  Cell *begin() const { return first; }
  Cell *end() const { return last; }
};

inline Cells cells_of(const char *address, int bytes) {
  Cell *first = cells + ((address - shared) >> granule_shift);
  return {first, first + (bytes >> granule_shift)};
}

void refine_granule(int element) {
  for (; (1 << granule_shift) > element; --granule_shift)
    for (int i = (shared_size >> (granule_shift - 1)) - 1; i > 0; --i) cells[i] = cells[i / 2];
}

[[noreturn]] void shared_race(int line, const char *mine, const char *theirs, Stamp stamp) {
  if (stamp.thread == SEVERAL)
    fault(line, "shared-memory race: this %s what several threads read (as on line %u), "
          "with no barrier between", mine, stamp.line);
  fault(line, "shared-memory race: this %s what thread %u %s on line %u, with no barrier between",
        mine, stamp.thread, theirs, stamp.line);
}

// Returns whether several threads have read it.
inline bool read_cell(Cell &cell, int line) {
  if (cell.read.thread == SEVERAL && cell.read.time == ticks) return true;
  Stamp write = cell.write, read = now(line);
  if (write.time < block_start) fault(line, "read of uninitialized shared memory");
  if (write.time == IN_FLIGHT)
    fault(line, "read of shared memory that has not yet arrived: thread %u has not waited for its "
          "copy on line %u", write.thread, write.line);
  if (concurrent(write)) shared_race(line, "reads", "wrote", write);
  if (concurrent(cell.read)) read.thread = SEVERAL;
  cell.read = read;
  return read.thread == SEVERAL;
}

inline void write_cell(Cell &cell, int line) {
  if (cell.write.time == IN_FLIGHT)
    fault(line, "shared-memory race: this overwrites the target of thread %u's unfinished copy on "
          "line %u", cell.write.thread, cell.write.line);
  if (concurrent(cell.write)) shared_race(line, "overwrites", "wrote", cell.write);
  if (concurrent(cell.read)) shared_race(line, "overwrites", "read", cell.read);
  cell.write = now(line);
}

struct AsyncCopy {
  char *to;
  const void *from;
  int bytes, line, group;
};

std::deque<AsyncCopy> in_flight[MAX_THREADS];
int committed[MAX_THREADS];
bool any_async;

// Device memory has a stamp for each element that this launch wrote. Reads leave none: a read that
// races with a write is found when it comes second, which the order of the blocks arranges.

constexpr unsigned PAGE = 1024;          // elements
constexpr size_t MAX_PAGES = 32 * 1024;  // 256 MiB; races on further writes go unseen

constexpr unsigned FIRST_ARGUMENT_SLOT = 3;  // as in runtime/plan.py

using Ranges = std::map<uintptr_t, size_t>;  // the bytes at each start
Ranges allocations;
Ranges operands;  // this call's arguments and results, if their sizes vary

// From `address` to the end of the range that it is in, or -1.
long bytes_left(const Ranges &ranges, uintptr_t address) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return -1;
  auto [start, size] = *std::prev(after);
  return address - start <= size ? size - (address - start) : -1;
}

std::unordered_map<uintptr_t, Stamp *> written;
std::vector<std::unique_ptr<Stamp[]>> pages;

struct Lookup {
  uintptr_t key;
  Stamp *page;
} recent[256];

// The stamps of the elements from `address` to the end of its 16 bytes, at least.
inline Stamp *stamps_of(const char *address, int element, bool create) {
  uintptr_t index = reinterpret_cast<uintptr_t>(address) >> __builtin_ctz(element);
  uintptr_t key = index / PAGE * 16 + element;
  Lookup &lookup = recent[(key * 0x9E3779B97F4A7C15ull) >> 56];
  if (lookup.key != key) {
    auto found = written.find(key);
    lookup = {key, found == written.end() ? nullptr : found->second};
  }
  if (!lookup.page && create && written.size() < MAX_PAGES) {
    if (written.size() == pages.size()) pages.emplace_back(new Stamp[PAGE]);
    lookup.page = pages[written.size()].get();
    std::fill_n(lookup.page, PAGE, Stamp{});
    written[key] = lookup.page;
  }
  return lookup.page ? lookup.page + index % PAGE : nullptr;
}

inline void *access_global(const void *base, long count, long index, int element, int lanes,
                           int line, bool write) {
  char *address = locate("global", base, count, index, element, lanes, line);
  for (int done = 0; done < element * lanes; done += 16) {
    int bytes = std::min(element * lanes, 16);
    Access access = write ? Access::GLOBAL_WRITE : Access::GLOBAL_READ;
    if (counts) record(access, uintptr_t(address + done), bytes, line);
    Stamp *stamp = stamps_of(address + done, element, write);
    for (; stamp && bytes; bytes -= element, ++stamp) {
      if (stamp->time && (stamp->time < block_start || concurrent(*stamp)))
        fault(line, "global-memory race: this %s what thread %u of %s block wrote on line %u",
              write ? "overwrites" : "reads", stamp->thread,
              stamp->time < block_start ? "another" : "this", stamp->line);
      if (write) *stamp = now(line);
    }
  }
  return address;
}

inline char *locate_shared(const void *base, long count, long index, int element, int lanes,
                           int line) {
  char *address = locate("shared", base, count, index, element, lanes, line);
  for (int done = 0; counts && done < element * lanes; done += 16)
    record(Access::SHARED, address + done - shared, std::min(element * lanes, 16), line);
  return address;
}

void abandon_copies() {
  for (auto &copies : in_flight) {
    for (AsyncCopy &copy : copies)
      for (Cell &cell : cells_of(copy.to, copy.bytes)) cell.write = {};
    copies.clear();
  }
  any_async = false;
}

}  // namespace

void begin_launch(unsigned shared_bytes) {
  if (any_async) abandon_copies();
  if (ticks > INT32_MAX) {
    ticks = 0;
    std::fill(std::begin(cells), std::end(cells), Cell{});
    std::fill(std::begin(unpublished), std::end(unpublished), 0);
    std::fill(std::begin(common_since), std::end(common_since), 0);
  }
  shared_size = shared_bytes;
  granule_shift = 3;
  if (!written.empty()) written = {};
  std::fill(std::begin(recent), std::end(recent), Lookup{});
}

void begin_block() {
  if (any_async) abandon_copies();
  block_start = ++ticks;
}

void order_block() { ++ticks; }

unsigned shared_offset(const void *address) { return static_cast<const char *>(address) - shared; }

const uint16_t *read_for_group(unsigned offset, int line) {
  if (offset + 16 > shared_size) fault(line, "shared access out of bounds: at byte %u", offset);
  for (Cell &cell : cells_of(shared + offset, 16)) {
    read_cell(cell, line);
    Stamp write = cell.write;
    if (write.time == ticks) shared_race(line, "reads", "wrote", write);
    if (unpublished[write.thread] >= block_start && unpublished[write.thread] <= write.time)
      fault(line, "read of shared memory that thread %u has not published since line %u",
            write.thread, write.line);
    cell.read.thread = SEVERAL;
  }
  return reinterpret_cast<const uint16_t *>(shared + offset);
}

// Small allocations start as NaNs, so that a kernel cannot pass by finding zeros.
SIM_EXPORT void *sim_allocate(size_t bytes) {
  void *memory;
  if (posix_memalign(&memory, 256, std::max<size_t>(bytes, 1))) return nullptr;
  memset(memory, 0xFF, std::min<size_t>(bytes, 64 << 20));
  allocations[uintptr_t(memory)] = bytes;
  return memory;
}

SIM_EXPORT void sim_free(void *memory) {
  auto found = allocations.find(uintptr_t(memory));
  if (found == allocations.end()) return;
  auto [start, size] = *found;
  operands.erase(operands.lower_bound(start), operands.upper_bound(start + size));
  allocations.erase(found);
  free(memory);
}

SIM_EXPORT bool sim_is_allocated(uintptr_t address, size_t bytes) {
  long left = bytes_left(allocations, address);
  return left >= 0 && bytes <= size_t(left);
}

// `words` has an address and a size for each. An empty operand may start where the next one does.
SIM_EXPORT void sim_set_operands(const uint64_t *words, size_t count) {
  operands.clear();
  for (; count--; words += 2) operands[words[0]] = std::max<size_t>(operands[words[0]], words[1]);
}

}  // namespace sim

using namespace sim;

long sim_global_buffer(unsigned long long address, long bytes, unsigned slot, int line) {
  if (slot >= FIRST_ARGUMENT_SLOT) {
    long left = bytes_left(operands, address);
    if (left < 0) left = bytes_left(allocations, address);
    if (left >= 0) return std::min(bytes, left);
  }
  if (sim_position.thread == 0 && bytes && !sim_is_allocated(address, bytes))
    fault(line, "buffer out of bounds: its %ld bytes are not inside one live allocation", bytes);
  return bytes;
}

void *sim_shared_buffer(long offset, long count, int element, int line) {
  if (offset < 0 || offset + count * element > shared_size)
    fault(line, "shared buffer out of bounds: it ends at byte %ld, but the launch has %u",
          offset + count * element, shared_size);
  refine_granule(element);
  return shared + offset;
}

SIM_ACCESS(sim_global_read) {
  return access_global(base, count, index, element, lanes, line, false);
}

SIM_ACCESS(sim_global_write) {
  return access_global(base, count, index, element, lanes, line, true);
}

SIM_ACCESS(sim_shared_read) {
  char *address = locate_shared(base, count, index, element, lanes, line);
  uint32_t &since = common_since[(address - shared) / 16];
  if (since == ticks && element * lanes <= 16) return address;
  bool common = element * lanes == 16;
  for (Cell &cell : cells_of(address, element * lanes)) common &= read_cell(cell, line);
  if (common) since = ticks;
  return address;
}

SIM_ACCESS(sim_shared_write) {
  char *address = locate_shared(base, count, index, element, lanes, line);
  for (Cell &cell : cells_of(address, element * lanes)) write_cell(cell, line);
  note_write();
  return address;
}

void sim_async_copy(void *base, long count, long index, int element, int lanes, int line,
                    const void *from) {
  int bytes = element * lanes;
  if (bytes != 4 && bytes != 8 && bytes != 16)
    fault(line, "an asynchronous copy moves 4, 8 or 16 bytes, not %d", bytes);
  char *to = locate_shared(base, count, index, element, lanes, line);
  for (Cell &cell : cells_of(to, bytes)) write_cell(cell, line), cell.write.time = IN_FLIGHT;
  unsigned thread = sim_position.thread;
  in_flight[thread].push_back({to, from, bytes, line, committed[thread]});
  any_async = true;
}

void sim_async_commit() { ++committed[sim_position.thread]; }

void sim_async_wait(int pending_groups) {
  auto &copies = in_flight[sim_position.thread];
  int first_pending = committed[sim_position.thread] - pending_groups;
  for (; !copies.empty() && copies.front().group < first_pending; copies.pop_front()) {
    AsyncCopy &copy = copies.front();
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
    for (Cell &cell : cells_of(copy.to, copy.bytes)) cell.write = now(copy.line);
    note_write();
  }
}

void sim_publish() { unpublished[sim_position.thread] = 0; }
