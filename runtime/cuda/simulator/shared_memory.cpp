// Shared memory, and the checks on every access to it.
#include <deque>

#include "state.h"

namespace sim {
namespace {

constexpr unsigned ALL_BYTES = MAX_BLOCKS * MAX_SHARED_BYTES, CHUNK = 16;
constexpr uint16_t SEVERAL = UINT16_MAX;  // the thread of a read that stands for several readers
// Times of a write that are none: that of an asynchronous copy, and the mark of an mbarrier.
constexpr uint32_t IN_FLIGHT = UINT32_MAX, RESERVED = UINT32_MAX - 1;

// There is a cell for each granule, the size of the smallest element kept in shared memory.
struct Cell {
  Stamp write, read;
};

alignas(1024) char shared[ALL_BYTES];
Cell cells[ALL_BYTES];
unsigned shared_size, granule_shift;
// When each warp last read in each chunk. It tells who the readers of a cell are, if several.
uint32_t read_by[MAX_WARPS][ALL_BYTES / CHUNK];
// When several threads had read all of a chunk that was written before the block's last barrier.
// Further reads, which are most of a matmul's, need no checks until the next barrier or write.
uint32_t common_since[ALL_BYTES / CHUNK];
// For each thread, the time of its first write since it last published, if there is one.
uint32_t unpublished[MAX_THREADS];

inline char *shared_of(unsigned block) { return shared + block * MAX_SHARED_BYTES; }
inline unsigned chunk_of(const char *address) { return unsigned(address - shared) / CHUNK; }

inline void note_write() {
  if (uint32_t &first = unpublished[self]; first < cluster_start) first = ticks;
}

inline bool is_by_engine(Stamp stamp) { return stamp.thread >= MAX_THREADS; }

inline bool is_unpublished(Stamp write) {
  if (is_by_engine(write)) return false;
  return unpublished[write.thread] >= cluster_start && unpublished[write.thread] <= write.time;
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
    for (int block = cluster_blocks - 1; block >= 0; --block) {
      int start = block * MAX_SHARED_BYTES >> (granule_shift - 1);
      for (int i = start + (shared_size >> (granule_shift - 1)) - 1; i >= start; --i)
        cells[i] = cells[i / 2];
    }
}

[[noreturn]] void shared_race(int line, const char *mine, const char *theirs, Stamp stamp) {
  if (stamp.thread == SEVERAL)
    fault(line, "shared-memory race: this %s what several threads read (as on line %u), "
          "with no barrier between", mine, stamp.line);
  if (is_by_engine(stamp))
    fault(line, "this %s shared memory that has not yet arrived: nothing has waited for the phase "
          "of the tensor copy on line %u", mine, stamp.line);
  fault(line, "shared-memory race: this %s what thread %u %s on line %u, with no barrier between",
        mine, stamp.thread % sim_position.threads, theirs, stamp.line);
}

[[noreturn]] void reserved(int line, Stamp stamp) {
  fault(line, "access to the mbarrier of line %u as if it were data", stamp.line);
}

// Returns whether it may count towards `common_since`.
SIM_HOT bool read_cell(Cell &cell, int line) {
  Stamp write = cell.write, read = now(line);
  uint32_t barrier = last_barrier[rank];
  if (cell.read.thread == SEVERAL && cell.read.time >= barrier && write.time < barrier) return true;
  if (write.time < cluster_start) fault(line, "read of uninitialized shared memory");
  if (write.time == RESERVED) reserved(line, write);
  if (write.time == IN_FLIGHT)
    fault(line, "read of shared memory that has not yet arrived: thread %u has not waited for its "
          "copy on line %u", write.thread % sim_position.threads, write.line);
  if (concurrent(write)) shared_race(line, "reads", "wrote", write);
  if (cell.read.thread == SEVERAL ? cell.read.time >= barrier : concurrent(cell.read))
    read.thread = SEVERAL;
  cell.read = read;
  return read.thread == SEVERAL && write.time < barrier;
}

bool knows_all_readers(unsigned chunk) {
  for (unsigned warp = 0; warp < cluster_blocks * block_warps; ++warp)
    if (read_by[warp][chunk] >= own_clock().known[warp]) return false;
  return true;
}

// Up to one chunk. Reads from before `settled` need no check.
inline void write_cells(const char *address, int bytes, Stamp stamp, uint32_t settled, int line) {
  for (Cell &cell : cells_of(address, bytes)) {
    if (cell.write.time == RESERVED) reserved(line, cell.write);
    if (cell.write.time == IN_FLIGHT)
      fault(line, "shared-memory race: this overwrites the target of thread %u's unfinished copy on "
            "line %u", cell.write.thread % sim_position.threads, cell.write.line);
    if (concurrent(cell.write)) shared_race(line, "overwrites", "wrote", cell.write);
    if (cell.read.thread != SEVERAL) {
      if (concurrent(cell.read)) shared_race(line, "overwrites", "read", cell.read);
    } else if (cell.read.time >= settled) {
      if (!knows_all_readers(chunk_of(address))) shared_race(line, "overwrites", "read", cell.read);
      settled = UINT32_MAX;  // the answer holds for the whole chunk
    }
    cell = {stamp, {}};
  }
  common_since[chunk_of(address)] = 0;
}

struct AsyncCopy {
  char *to;
  const void *from;
  int bytes, line, group;
};

std::deque<AsyncCopy> in_flight[MAX_THREADS];
int committed[MAX_THREADS];
bool any_async;

SIM_HOT char *locate_shared(const void *base, long count, long index, int element, int lanes,
                            int line) {
  char *address = locate("shared", base, count, index, element, lanes, line);
  for (int done = 0; counts && done < element * lanes; done += CHUNK)
    record(Access::SHARED, address + done - shared, std::min<int>(element * lanes, CHUNK), line);
  return address;
}

inline char *chunk_at(unsigned block, unsigned offset, int line) {
  if (offset + CHUNK > shared_size) fault(line, "shared access out of bounds: at byte %u", offset);
  return shared_of(block) + offset;
}

}  // namespace

void begin_shared_memory(unsigned bytes) { shared_size = bytes, granule_shift = 3; }

void abandon_copies() {
  if (!any_async) return;
  for (auto &copies : in_flight) {
    for (AsyncCopy &copy : copies)
      for (Cell &cell : cells_of(copy.to, copy.bytes)) cell.write = {};
    copies.clear();
  }
  any_async = false;
}

void forget_shared_times() {
  memset(cells, 0, sizeof cells);
  memset(read_by, 0, sizeof read_by);
  memset(common_since, 0, sizeof common_since);
  memset(unpublished, 0, sizeof unpublished);
}

void save_shared(SharedImage &image) {
  image.bytes.assign(shared, shared + shared_size);
  image.granule_shift = granule_shift;
  image.is_written.clear();
  for (Cell &cell : cells_of(shared, shared_size))
    image.is_written.push_back(cell.write.time >= cluster_start && cell.write.time < RESERVED);
}

void restore_shared(const SharedImage &image) {
  std::copy(image.bytes.begin(), image.bytes.end(), shared);
  unsigned finer = image.granule_shift - granule_shift;
  for (unsigned i = 0; i < image.is_written.size() << finer; ++i)
    cells[i] = {{image.is_written[i >> finer] ? ticks : 0}, {}};
}

unsigned shared_offset(const void *address) {
  return static_cast<const char *>(address) - shared_of(rank);
}

const uint16_t *read_for_group(unsigned offset, int line) {
  char *address = chunk_at(rank, offset, line);
  for (Cell &cell : cells_of(address, CHUNK)) {
    read_cell(cell, line);
    Stamp write = cell.write;
    if (!is_known(write)) shared_race(line, "reads", "wrote", write);
    if (is_unpublished(write))
      fault(line, "read of shared memory that thread %u has not published since line %u",
            write.thread % sim_position.threads, write.line);
    cell.read.thread = SEVERAL;
  }
  read_by[self / WARP][chunk_of(address)] = ticks;
  return reinterpret_cast<const uint16_t *>(address);
}

char *write_for_engine(unsigned block, unsigned offset, Stamp stamp) {
  char *address = chunk_at(block, offset, stamp.line);
  for (Cell &cell : cells_of(address, CHUNK))
    if (cell.write.time >= cluster_start && cell.write.time < RESERVED && is_unpublished(cell.write))
      fault(stamp.line, "a tensor copy overwrites what thread %u has not published since line %u",
            cell.write.thread % sim_position.threads, cell.write.line);
  write_cells(address, CHUNK, stamp, cluster_start, stamp.line);
  return address;
}

void reserve_shared(unsigned block, unsigned offset, int line) {
  write_cells(shared_of(block) + offset, 8, {RESERVED, 0, uint16_t(line)}, cluster_start, line);
}

void release_shared(unsigned block, unsigned offset) {
  for (Cell &cell : cells_of(shared_of(block) + offset, 8)) cell = {};
}

}  // namespace sim

using namespace sim;

void *sim_shared_buffer(long offset, long count, int element, int line) {
  if (offset < 0 || offset + count * element > shared_size)
    fault(line, "shared buffer out of bounds: it ends at byte %ld, but the launch has %u",
          offset + count * element, shared_size);
  refine_granule(element);
  return shared_of(rank) + offset;
}

void *sim_locate_shared(const void *base, long count, long index, int element, int line) {
  return locate("shared", base, count, index, element, 1, line);
}

SIM_ACCESS(sim_shared_read) {
  char *address = locate_shared(base, count, index, element, lanes, line);
  int bytes = std::min<int>(element * lanes, CHUNK);
  for (char *at = address; at < address + element * lanes; at += CHUNK) {
    read_by[self / WARP][chunk_of(at)] = ticks;
    uint32_t &since = common_since[chunk_of(at)];
    if (since >= last_barrier[rank]) continue;
    bool common = bytes == CHUNK;
    for (Cell &cell : cells_of(at, bytes)) common &= read_cell(cell, line);
    if (common) since = ticks;
  }
  return address;
}

SIM_ACCESS(sim_shared_write) {
  char *address = locate_shared(base, count, index, element, lanes, line);
  for (char *at = address; at < address + element * lanes; at += CHUNK)
    write_cells(at, std::min<int>(element * lanes, CHUNK), now(line), last_barrier[rank], line);
  note_write();
  return address;
}

void sim_async_copy(void *base, long count, long index, int element, int lanes, int line,
                    const void *from) {
  int bytes = element * lanes;
  if (bytes != 4 && bytes != 8 && bytes != 16)
    fault(line, "an asynchronous copy moves 4, 8 or 16 bytes, not %d", bytes);
  char *to = locate_shared(base, count, index, element, lanes, line);
  write_cells(to, bytes, {IN_FLIGHT, uint16_t(self), uint16_t(line)}, last_barrier[rank], line);
  in_flight[self].push_back({to, from, bytes, line, committed[self]});
  any_async = true;
}

void sim_async_commit() { ++committed[self]; }

void sim_async_wait(int pending_groups) {
  auto &copies = in_flight[self];
  int first_pending = committed[self] - pending_groups;
  for (; !copies.empty() && copies.front().group < first_pending; copies.pop_front()) {
    AsyncCopy &copy = copies.front();
    copy.from ? memcpy(copy.to, copy.from, copy.bytes) : memset(copy.to, 0, copy.bytes);
    for (Cell &cell : cells_of(copy.to, copy.bytes)) cell.write = now(copy.line);
    note_write();
  }
}

void sim_publish() { unpublished[self] = 0; }
