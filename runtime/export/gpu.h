// What the CUDA back end takes from program.c. It is the graph of backlit's `cuda/nodes.py`.

#include "library.h"

typedef struct {
  const char *name;
  uint32_t image;  // the cubin that has it
  uint32_t blocks, threads, shared_bytes;
  int is_cooperative;
} BlGpuKernel;

typedef enum { BL_LAUNCH, BL_IF, BL_WHILE } BlNodeKind;

// A launch of kernel `number`, with `count` arguments from `first` on. Or a conditional node, whose
// gate is at word `number` of the table, and whose body is the next `count` nodes.
typedef struct { BlNodeKind kind; uint32_t number, count, first; } BlNode;

// Word `at` of the table is an offset, to which each call adds the address in `slot`.
typedef struct { uint32_t at, slot; } BlBase;

typedef struct {
  int capability;  // such as 86 for sm_86
  int is_exact;    // whether later GPUs of its family lack some of its instructions
  int driver;      // the oldest that runs it, such as 12040 for CUDA 12.4
  const char *const *images;
  size_t image_count;
  const BlGpuKernel *kernels;
  size_t kernel_count;
  const BlNode *nodes;
  size_t node_count;
  const uint64_t *arguments;
  const BlBase *bases;
  size_t base_count;
} BlGraph;

extern const BlGraph bl_graph;
