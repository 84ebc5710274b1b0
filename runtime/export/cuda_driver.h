// The part of CUDA's driver API that an export uses. It is loaded when a context is made, so
// neither the toolkit's headers nor its stubs are needed to build, and a missing driver is an error
// code. The names are those that libcuda.so.1 exports. The tests compare all this with cuda.h.

#include <stddef.h>
#include <stdint.h>

#ifndef CUDA_VERSION  // else cuda.h has declared these
typedef int CUresult, CUdevice, CUdevice_attribute, CUfunction_attribute, CUpointer_attribute;
typedef int CUkernelNodeAttrID;
typedef unsigned long long CUdeviceptr, CUgraphConditionalHandle;
typedef void *CUcontext, *CUstream, *CUmodule, *CUfunction, *CUgraph, *CUgraphNode, *CUgraphExec;
typedef void CUgraphEdgeData, CUDA_KERNEL_NODE_PARAMS_v2, CUgraphNodeParams, CUkernelNodeAttrValue;
#endif

enum {
  BL_CUDA_ERROR_OUT_OF_MEMORY = 2,
  BL_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  BL_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  BL_CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97,
  BL_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  BL_CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
  BL_CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
  BL_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
  BL_CU_MEMORYTYPE_DEVICE = 2,
  BL_CU_MEMHOSTALLOC_DEVICEMAP = 2,
  BL_CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2,
  BL_CU_GRAPH_NODE_TYPE_CONDITIONAL = 13,
  BL_CU_GRAPH_COND_TYPE_IF = 0,
  BL_CU_GRAPH_COND_TYPE_WHILE = 1,
};

// CUDA_KERNEL_NODE_PARAMS_v2
typedef struct {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ, blockDimX, blockDimY, blockDimZ, sharedMemBytes;
  void **kernelParams, **extra;
  void *kern;
  CUcontext ctx;
} BlKernelNode;

// CUkernelNodeAttrValue
typedef union {
  long long reserved[8];
  int cooperative;
} BlAttributeValue;

// CUgraphNodeParams, with the `conditional` of its union
typedef struct {
  int type, reserved0[3];
  struct {
    CUgraphConditionalHandle handle;
    int type;
    unsigned size;
    CUgraph *phGraph_out;
    CUcontext ctx;
  } conditional;
  long long reserved1[25], reserved2;
} BlConditionalNode;

#define BL_CUDA_FUNCTIONS(F)                                                                  \
  F(cuInit, unsigned)                                                                         \
  F(cuDriverGetVersion, int *)                                                                \
  F(cuGetErrorString, CUresult, const char **)                                                \
  F(cuDeviceGetCount, int *)                                                                  \
  F(cuDeviceGet, CUdevice *, int)                                                             \
  F(cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice)                                \
  F(cuDevicePrimaryCtxRetain, CUcontext *, CUdevice)                                          \
  F(cuDevicePrimaryCtxRelease_v2, CUdevice)                                                   \
  F(cuCtxPushCurrent_v2, CUcontext)                                                           \
  F(cuCtxPopCurrent_v2, CUcontext *)                                                          \
  F(cuStreamCreate, CUstream *, unsigned)                                                     \
  F(cuStreamDestroy_v2, CUstream)                                                             \
  F(cuStreamSynchronize, CUstream)                                                            \
  F(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                     \
  F(cuMemFree_v2, CUdeviceptr)                                                                \
  F(cuMemHostAlloc, void **, size_t, unsigned)                                                \
  F(cuMemFreeHost, void *)                                                                    \
  F(cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream)                        \
  F(cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream)                              \
  F(cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream)                         \
  F(cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr)            \
  F(cuModuleLoadData, CUmodule *, const void *)                                               \
  F(cuModuleUnload, CUmodule)                                                                 \
  F(cuModuleGetFunction, CUfunction *, CUmodule, const char *)                                \
  F(cuFuncSetAttribute, CUfunction, CUfunction_attribute, int)                                \
  F(cuGraphCreate, CUgraph *, unsigned)                                                       \
  F(cuGraphDestroy, CUgraph)                                                                  \
  F(cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long)                  \
  F(cuGraphExecDestroy, CUgraphExec)                                                          \
  F(cuGraphLaunch, CUgraphExec, CUstream)                                                     \
  F(cuGraphKernelNodeSetAttribute, CUgraphNode, CUkernelNodeAttrID,                           \
    const CUkernelNodeAttrValue *)                                                            \
  F(cuGraphAddKernelNode_v2, CUgraphNode *, CUgraph, const CUgraphNode *, size_t,             \
    const CUDA_KERNEL_NODE_PARAMS_v2 *)

// A driver may lack these. It is then too old for any library that calls them.
#define BL_CUDA_CONDITIONAL_FUNCTIONS(F)                                                      \
  F(cuGraphConditionalHandleCreate, CUgraphConditionalHandle *, CUgraph, CUcontext, unsigned, \
    unsigned)                                                                                 \
  F(cuGraphAddNode_v2, CUgraphNode *, CUgraph, const CUgraphNode *, const CUgraphEdgeData *,  \
    size_t, CUgraphNodeParams *)
