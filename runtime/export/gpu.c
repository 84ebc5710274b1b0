// The CUDA back end of an exported library. A context builds one graph, and a call is one copy of
// its table to the device and one launch of that graph.
//
// The table has the slots, the program's words, and then the values of the dims.

#include "gpu.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_driver.h"

enum { DEFAULT_SHARED_BYTES = 48 << 10, DIM_WORDS = 4, GATE_WORDS = 3 };

// Pinned memory. Kernels write the first two fields straight to the host.
typedef struct {
  uint32_t failure, last_kernel;  // the second counts from 1
  _Alignas(64) uint64_t table[];
} Staging;

typedef struct { uint32_t at; CUgraphConditionalHandle handle; } Gate;

struct BlBackend {
  void *driver;
#define DECLARE(name, ...) CUresult (*name)(__VA_ARGS__);
  BL_CUDA_FUNCTIONS(DECLARE)
  BL_CUDA_CONDITIONAL_FUNCTIONS(DECLARE)
  int gpu, owns_stream;
  CUdevice device;
  CUcontext context;
  CUstream stream;
  CUmodule *modules;
  CUfunction *functions;
  CUgraph graph;  // it owns the gates' handles, and so stays
  CUgraphExec executable;
  CUdeviceptr table, constants;
  Staging *staging;
  Gate *gates;
  size_t gate_count;
};

static size_t first_dim_word(void) {
  return (bl_slot_count() + bl_program.word_count + DIM_WORDS - 1) / DIM_WORDS * DIM_WORDS;
}

static size_t table_bytes(void) {
  return (first_dim_word() + DIM_WORDS * bl_program.public.dim_count) * sizeof(uint64_t);
}

static const char *reason(BlBackend *self, CUresult result) {
  const char *text = NULL;
  self->cuGetErrorString(result, &text);
  return text ? text : "an unknown error";
}

static backlit_status checked(BlBackend *self, const char *function, CUresult result,
                              backlit_error *error) {
  if (!result) return BACKLIT_OK;
  int is_full = result == BL_CUDA_ERROR_OUT_OF_MEMORY;
  return bl_fail(error, is_full ? BACKLIT_OUT_OF_MEMORY : BACKLIT_DRIVER_ERROR, "%s failed: %s",
                 function, is_full ? "the GPU is out of memory" : reason(self, result));
}

#define CUDA(function, ...) BL_TRY(checked(self, #function, self->function(__VA_ARGS__), error))

// Returns `call`, made while the GPU's context is current. The caller's context is current after.
#define RETURN_IN_CONTEXT(call)                  \
  do {                                           \
    CUDA(cuCtxPushCurrent_v2, self->context);    \
    backlit_status status = (call);              \
    self->cuCtxPopCurrent_v2(&(CUcontext){0});   \
    return status;                               \
  } while (0)

// ---- The driver and the card ----

static backlit_status load_driver(BlBackend *self, backlit_error *error) {
  // The driver has threads and exit handlers of its own, so it is never unloaded.
  if (!(self->driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE)))
    return bl_fail(error, BACKLIT_UNSUPPORTED,
                   "the library needs a GPU, and no NVIDIA driver is installed (%s)", dlerror());
  int is_complete = 1, version = 0;
#define LOOK_UP(name, ...) *(void **)&self->name = dlsym(self->driver, #name);
#define NEED(name, ...) LOOK_UP(name) is_complete &= self->name != NULL;
  BL_CUDA_FUNCTIONS(NEED)
  BL_CUDA_CONDITIONAL_FUNCTIONS(LOOK_UP)
  if (self->cuDriverGetVersion) self->cuDriverGetVersion(&version);
  if (!is_complete || version < bl_graph.driver)
    return bl_fail(error, BACKLIT_UNSUPPORTED,
                   "the NVIDIA driver supports CUDA %d.%d, and the library needs %d.%d; update it",
                   version / 1000, version % 1000 / 10, bl_graph.driver / 1000,
                   bl_graph.driver % 1000 / 10);
  CUresult result = self->cuInit(0);
  if (!result) return BACKLIT_OK;
  return bl_fail(error, BACKLIT_UNSUPPORTED,
                 "the library found no usable GPU (%s); see what nvidia-smi says",
                 reason(self, result));
}

// A cubin runs on the GPUs of its major version, from its minor version on.
static backlit_status check_card(BlBackend *self, backlit_error *error) {
  int count, major, minor, shared, wanted = bl_graph.capability;
  CUDA(cuDeviceGetCount, &count);
  if (self->gpu < 0 || self->gpu >= count)
    return bl_fail(error, BACKLIT_INVALID, "there is no GPU %d among the %d that are visible",
                   self->gpu, count);
  CUDA(cuDeviceGet, &self->device, self->gpu);
  CUDA(cuDeviceGetAttribute, &major, BL_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, self->device);
  CUDA(cuDeviceGetAttribute, &minor, BL_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, self->device);
  if (major != wanted / 10 || (bl_graph.is_exact ? minor != wanted % 10 : minor < wanted % 10))
    return bl_fail(error, BACKLIT_UNSUPPORTED,
                   "the library is for sm_%d, and GPU %d is sm_%d%d; export it again for that arch",
                   wanted, self->gpu, major, minor);
  CUDA(cuDeviceGetAttribute, &shared, BL_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
       self->device);
  for (size_t n = 0; n < bl_graph.kernel_count; n++)
    if (bl_graph.kernels[n].shared_bytes > (uint32_t)shared)
      return bl_fail(error, BACKLIT_UNSUPPORTED,
                     "the kernel %s needs %u bytes of shared memory, and GPU %d has %d; "
                     "export it again for sm_%d%d", bl_graph.kernels[n].name,
                     bl_graph.kernels[n].shared_bytes, self->gpu, shared, major, minor);
  return BACKLIT_OK;
}

// ---- The graph ----

static backlit_status load_kernels(BlBackend *self, backlit_error *error) {
  for (size_t n = 0; n < bl_graph.image_count; n++)
    CUDA(cuModuleLoadData, &self->modules[n], bl_graph.images[n]);
  for (size_t n = 0; n < bl_graph.kernel_count; n++) {
    const BlGpuKernel *kernel = &bl_graph.kernels[n];
    CUDA(cuModuleGetFunction, &self->functions[n], self->modules[kernel->image], kernel->name);
    if (kernel->shared_bytes > DEFAULT_SHARED_BYTES)
      CUDA(cuFuncSetAttribute, self->functions[n],
           BL_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel->shared_bytes);
  }
  return BACKLIT_OK;
}

// Each of these adds a node that depends on `*last`, unless that is null, and then replaces it.

static backlit_status add_launch(BlBackend *self, CUgraph graph, const BlNode *node,
                                 CUgraphNode *last, backlit_error *error) {
  const BlGpuKernel *kernel = &bl_graph.kernels[node->number];
  void *arguments[1 + node->count];
  arguments[0] = &self->table;
  for (uint32_t n = 0; n < node->count; n++)
    arguments[1 + n] = (void *)&bl_graph.arguments[node->first + n];
  BlKernelNode launch = {
      .func = self->functions[node->number],
      .gridDimX = kernel->blocks, .gridDimY = 1, .gridDimZ = 1,
      .blockDimX = kernel->threads, .blockDimY = 1, .blockDimZ = 1,
      .sharedMemBytes = kernel->shared_bytes,
      .kernelParams = arguments,
  };
  CUgraphNode before = *last;
  CUDA(cuGraphAddKernelNode_v2, last, graph, before ? &before : NULL, before != NULL, &launch);
  BlAttributeValue yes = {.cooperative = 1};
  if (kernel->is_cooperative)
    CUDA(cuGraphKernelNodeSetAttribute, *last, BL_CU_LAUNCH_ATTRIBUTE_COOPERATIVE, (void *)&yes);
  return BACKLIT_OK;
}

static backlit_status add_chain(BlBackend *self, CUgraph graph, const BlNode *nodes, size_t count,
                                backlit_error *error);

static backlit_status add_conditional(BlBackend *self, CUgraph graph, const BlNode *node,
                                      CUgraphNode *last, backlit_error *error) {
  Gate *gate = &self->gates[self->gate_count++];
  gate->at = node->number;
  // It gets no default: a kernel sets it each time before the node runs.
  CUDA(cuGraphConditionalHandleCreate, &gate->handle, graph, self->context, 0, 0);
  int type = node->kind == BL_WHILE ? BL_CU_GRAPH_COND_TYPE_WHILE : BL_CU_GRAPH_COND_TYPE_IF;
  BlConditionalNode added = {
      .type = BL_CU_GRAPH_NODE_TYPE_CONDITIONAL,
      .conditional = {.handle = gate->handle, .type = type, .size = 1, .ctx = self->context},
  };
  CUgraphNode before = *last;
  CUDA(cuGraphAddNode_v2, last, graph, before ? &before : NULL, NULL, before != NULL, &added);
  return add_chain(self, added.conditional.phGraph_out[0], node + 1, node->count, error);
}

static backlit_status add_chain(BlBackend *self, CUgraph graph, const BlNode *nodes, size_t count,
                                backlit_error *error) {
  CUgraphNode last = NULL;
  for (const BlNode *node = nodes; node < nodes + count; node++) {
    int is_launch = node->kind == BL_LAUNCH;
    BL_TRY((is_launch ? add_launch : add_conditional)(self, graph, node, &last, error));
    if (!is_launch) node += node->count;
  }
  return BACKLIT_OK;
}

// ---- Memory ----

static backlit_status copy(BlBackend *self, void *to, const void *from, size_t bytes,
                           BlDirection direction, backlit_error *error) {
  if (direction == BL_ON_DEVICE) {  // what follows it on the stream is waited for
    CUDA(cuMemcpyDtoDAsync_v2, (CUdeviceptr)to, (CUdeviceptr)from, bytes, self->stream);
    return BACKLIT_OK;
  }
  if (direction == BL_TO_DEVICE)
    CUDA(cuMemcpyHtoDAsync_v2, (CUdeviceptr)to, from, bytes, self->stream);
  else
    CUDA(cuMemcpyDtoHAsync_v2, to, (CUdeviceptr)from, bytes, self->stream);
  CUDA(cuStreamSynchronize, self->stream);
  return BACKLIT_OK;
}

backlit_status bl_copy(BlBackend *self, void *to, const void *from, size_t bytes,
                       BlDirection direction, backlit_error *error) {
  RETURN_IN_CONTEXT(copy(self, to, from, bytes, direction, error));
}

static backlit_status allocate(BlBackend *self, size_t bytes, void **data, backlit_error *error) {
  CUdeviceptr address;
  CUDA(cuMemAlloc_v2, &address, bytes);
  *data = (void *)address;
  return BACKLIT_OK;
}

backlit_status bl_allocate(BlBackend *self, size_t bytes, void **data, backlit_error *error) {
  RETURN_IN_CONTEXT(allocate(self, bytes, data, error));
}

void bl_free(BlBackend *self, void *data) {
  if (self->cuCtxPushCurrent_v2(self->context)) return;
  self->cuMemFree_v2((CUdeviceptr)data);
  self->cuCtxPopCurrent_v2(&(CUcontext){0});
}

// The memory of this GPU, or pinned or managed memory.
int bl_reaches(BlBackend *self, const void *data) {
  int type = 0, is_managed = 0, gpu = 0;
  CUpointer_attribute asked[] = {BL_CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                 BL_CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                 BL_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  void *answers[] = {&type, &is_managed, &gpu};
  // If the driver cannot answer, its next call fails too, and tells why.
  if (self->cuPointerGetAttributes(3, asked, answers, (CUdeviceptr)data)) return 1;
  return type && (type != BL_CU_MEMORYTYPE_DEVICE || is_managed || gpu == self->gpu);
}

// ---- Contexts ----

static backlit_status set_up(BlBackend *self, backlit_error *error) {
  if (!self->stream) {
    CUDA(cuStreamCreate, &self->stream, 0);
    self->owns_stream = 1;
  }
  size_t constant_bytes = bl_program.constants_end - bl_program.constants;
  if (constant_bytes) {
    CUDA(cuMemAlloc_v2, &self->constants, constant_bytes);
    BL_TRY(copy(self, (void *)self->constants, bl_program.constants, constant_bytes, BL_TO_DEVICE,
                error));
  }
  CUDA(cuMemAlloc_v2, &self->table, table_bytes());
  CUDA(cuMemHostAlloc, (void **)&self->staging, sizeof(Staging) + table_bytes(),
       BL_CU_MEMHOSTALLOC_DEVICEMAP);
  BL_TRY(load_kernels(self, error));
  CUDA(cuGraphCreate, &self->graph, 0);
  BL_TRY(add_chain(self, self->graph, bl_graph.nodes, bl_graph.node_count, error));
  CUDA(cuGraphInstantiateWithFlags, &self->executable, self->graph, 0);
  return BACKLIT_OK;
}

backlit_status bl_open(const backlit_options *options, BlBackend **backend, backlit_error *error) {
  BlBackend *self = *backend = calloc(1, sizeof *self);
  if (!self || !(self->modules = calloc(bl_graph.image_count + 1, sizeof *self->modules)) ||
      !(self->functions = calloc(bl_graph.kernel_count + 1, sizeof *self->functions)) ||
      !(self->gates = calloc(bl_graph.node_count + 1, sizeof *self->gates)))
    return bl_fail(error, BACKLIT_OUT_OF_MEMORY, "cannot allocate a context");
  self->gpu = options->gpu;
  self->stream = options->stream;
  BL_TRY(load_driver(self, error));
  BL_TRY(check_card(self, error));
  CUDA(cuDevicePrimaryCtxRetain, &self->context, self->device);
  RETURN_IN_CONTEXT(set_up(self, error));
}

// It also takes a back end that `bl_open` left half made.
void bl_close(BlBackend *self) {
  if (self->context && !self->cuCtxPushCurrent_v2(self->context)) {
    if (self->executable) self->cuGraphExecDestroy(self->executable);
    if (self->graph) self->cuGraphDestroy(self->graph);
    for (size_t n = 0; n < bl_graph.image_count; n++)
      if (self->modules[n]) self->cuModuleUnload(self->modules[n]);
    if (self->staging) self->cuMemFreeHost(self->staging);
    if (self->table) self->cuMemFree_v2(self->table);
    if (self->constants) self->cuMemFree_v2(self->constants);
    if (self->owns_stream) self->cuStreamDestroy_v2(self->stream);
    self->cuCtxPopCurrent_v2(&(CUcontext){0});
  }
  if (self->context) self->cuDevicePrimaryCtxRelease_v2(self->device);
  if (self->driver) dlclose(self->driver);
  free(self->modules);
  free(self->functions);
  free(self->gates);
  free(self);
}

// ---- Running ----

static void stage(BlBackend *self, const uint64_t *slots, const int64_t *dims,
                  const uint64_t *words) {
  uint64_t *table = self->staging->table;
  self->staging->failure = self->staging->last_kernel = 0;
  memcpy(table, slots, bl_slot_count() * sizeof *table);
  memcpy(table + bl_slot_count(), words, bl_program.word_count * sizeof *table);
  table[ERROR_SLOT] = (uintptr_t)self->staging;
  table[CONSTANTS_SLOT] = self->constants;
  for (size_t n = 0; n < bl_program.public.dim_count; n++) {
    size_t at = first_dim_word() + DIM_WORDS * n;
    table[at] = dims[n];
    table[bl_first_dim_slot() + n] = self->table + at * sizeof *table;
  }
  for (size_t slot = 0; slot < bl_slot_count(); slot++)
    if (!table[slot]) table[slot] = self->table;  // for what is empty
  for (size_t n = 0; n < bl_graph.base_count; n++)
    table[bl_graph.bases[n].at] += table[bl_graph.bases[n].slot];
  for (const Gate *gate = self->gates; gate < self->gates + self->gate_count; gate++)
    memcpy(table + gate->at, (uint64_t[]){0, 1, gate->handle}, GATE_WORDS * sizeof *table);
}

static backlit_status launch(BlBackend *self, backlit_error *error) {
  CUDA(cuMemcpyHtoDAsync_v2, self->table, self->staging->table, table_bytes(), self->stream);
  CUDA(cuGraphLaunch, self->executable, self->stream);
  CUresult result = self->cuStreamSynchronize(self->stream);
  uint32_t kernel = self->staging->last_kernel;
  if (result && kernel && kernel <= bl_graph.kernel_count)
    return bl_fail(error, BACKLIT_DRIVER_ERROR, "the kernel %s failed: %s",
                   bl_graph.kernels[kernel - 1].name, reason(self, result));
  return checked(self, "cuStreamSynchronize", result, error);
}

static backlit_status launch_in_context(BlBackend *self, backlit_error *error) {
  RETURN_IN_CONTEXT(launch(self, error));
}

backlit_status bl_execute(BlBackend *self, uint64_t *table, const int64_t *dims,
                          const uint64_t *words, uint32_t *failure, backlit_error *error) {
  stage(self, table, dims, words);
  BL_TRY(launch_in_context(self, error));
  *failure = self->staging->failure;
  return BACKLIT_OK;
}
