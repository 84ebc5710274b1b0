
// The kernels that steer a graph: what pool.c's walk does on a CPU. They follow cuda.cuh.
// Each takes the place in the call's table of its own words, which nodes.py lays out.

#ifdef __CUDACC_RTC__  // the driver supplies it, and nvcc declares it
extern "C" __device__ void cudaGraphSetConditional(u64 handle, u32 value);
#endif

// The condition of one conditional node. Without a handle, the host reads `is_open` instead.
struct Gate { u64 is_open, has_handle, handle; };

// A slot of the table that moves with a loop: in step i, `parent` + i * stride + (i & 1) * swap.
struct Cursor { u64 slot, parent, stride, swap; };

struct Loop {
  Gate gate;
  u64 step, limit;
  u64 failure;     // 0 for a loop that only counts; else the error word for passing the limit
  u64 is_careful;  // whether it ends once a check has failed, since it may not otherwise
  u64 cursor_count;  // the cursors follow
};

struct Switch { u64 index_bytes, count; };  // a gate for each branch follows

BL_INLINE void set_gate(Gate *gate, bool is_open) {
  gate->is_open = is_open;
#if BL_HAS_CONDITIONALS
  if (gate->has_handle) cudaGraphSetConditional(gate->handle, is_open);
#endif
}

// Runs before a loop, and again at the end of its body.
extern "C" __global__ void bl_step(const u64 *table, u64 at, u64 is_first, u64 condition) {
  u64 *words = (u64 *)table;
  Loop *loop = (Loop *)(words + at);
  const Cursor *cursors = (const Cursor *)(loop + 1);
  u64 i = is_first ? 0 : loop->step + 1;
  for (u64 n = threadIdx.x; n < loop->cursor_count; n += 32) {
    Cursor cursor = cursors[n];
    words[cursor.slot] = words[cursor.parent] + i * cursor.stride + (i & 1) * cursor.swap;
  }
  __syncthreads();
  if (threadIdx.x) return;
  loop->step = i;
  bool goes_on = true;
  if (loop->failure) {
    volatile u32 *error = (volatile u32 *)table[0];
    goes_on = load(bl_global<u8>(table, condition, 1), 0) && !(loop->is_careful && *error);
    if (goes_on && i == loop->limit && !*error) *error = loop->failure;
  }
  set_gate(&loop->gate, goes_on && i < loop->limit);
}

extern "C" __global__ void bl_choose(const u64 *table, u64 at, u64 index) {
  Switch *branches = (Switch *)(table + at);
  i64 count = branches->count;
  i64 k = branches->index_bytes == 1 ? (i64)load(bl_global<u8>(table, index, 1), 0)
                                     : (i64)load(bl_global<i32>(table, index, 1), 0);
  k = k < 0 ? 0 : k < count ? k : count - 1;
  for (i64 n = 0; n < count; n++) set_gate((Gate *)(branches + 1) + n, n == k);
}
