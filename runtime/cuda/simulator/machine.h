// What a kernel built for the host may ask of the simulated GPU.
//
// Every request carries the line of the CUDA source that made it, which is how faults and counts
// find their way back there. This file includes nothing: it is parsed once for each program.
#pragma once
#pragma GCC visibility push(default)

extern "C" {
struct SimPosition {
  unsigned thread, block, threads, blocks;
};
extern SimPosition sim_position;

// `lanes` consecutive elements of `element` bytes, at `index` in a buffer of `count` elements.
// Each returns the address, after checking that the access is allowed.
#define SIM_ACCESS(name) \
  void *name(const void *base, long count, long index, int element, int lanes, int line)
SIM_ACCESS(sim_global_read);
SIM_ACCESS(sim_global_write);
SIM_ACCESS(sim_shared_read);
SIM_ACCESS(sim_shared_write);

// The bytes that a buffer has, after checking that they are in device memory. A kernel declares
// those of the bound, so an argument or a result, known by its slot of the table, may have fewer.
long sim_global_buffer(unsigned long long address, long bytes, unsigned slot, int line);
// The start of a buffer, after checking that all of it is in shared memory.
void *sim_shared_buffer(long offset, long count, int element, int line);

// cp.async: `from` is null to fill with zeros. Nothing moves before `sim_async_wait` needs it to.
void sim_async_copy(void *base, long count, long index, int element, int lanes, int line,
                    const void *from);
void sim_async_commit();
void sim_async_wait(int pending_groups);

void sim_barrier(int line);
void sim_warp_barrier(int line);
void sim_cluster_barrier(int line);
void sim_grid_barrier(int line);
unsigned sim_ballot(bool vote, int line);
unsigned long long sim_shuffle(unsigned long long bits, int source_lane, int line);
void sim_load_matrices(const void *row, bool transposed, void *fragment, int line);

enum SimMmaType { SIM_MMA_F16, SIM_MMA_BF16, SIM_MMA_TF32 };
void sim_mma(SimMmaType type, const void *a, const void *b, float *accumulator, int line);

// wgmma. An operand is a lane's four `registers` or, if that is null, a matrix in shared memory.
// Nothing is added to the sums before `sim_group_wait` needs it to be.
struct SimOperand {
  const void *registers, *start;
  int across;  // elements
  bool transposed;
};
void sim_publish();
void sim_group_mma(SimMmaType type, float *sums, int columns, SimOperand a, SimOperand b, int line);
void sim_group_commit(int line);
void sim_group_wait(int pending_batches, int line);
void sim_max_registers(bool raises, int count, int line);

// The rest are done once for a warp, whose lanes must give the same operands. With `everywhere`,
// they are done at the same place in each block of the cluster.
void *sim_locate_shared(const void *base, long count, long index, int element, int line);
void sim_mbarrier_init(const void *mbarrier, int arrivals, int line);
void sim_mbarrier_arrive(const void *mbarrier, int expected_bytes, bool everywhere, int line);
void sim_mbarrier_wait(const void *mbarrier, int phase, int line);

struct SimTensor {  // of 16-bit elements, and with the contiguous axis first
  const void *base;
  long count, sizes[3], strides[2], lines;
};
void sim_tensor_map(const void *slot, SimTensor tensor, int line);
void sim_tensor_copy(const void *slot, int x, int y, int z, const void *to, long room,
                     const void *mbarrier, bool everywhere, int line);

float sim_from_f16(unsigned short bits);
unsigned short sim_to_f16(float value);
}

#pragma GCC visibility pop
