// Stands in for libcuda, as far as Triton uses it. It describes an H100 and runs nothing.
#include <stdint.h>

#define SUCCEEDS(name) \
  int name(void) { return 0; }
#define GIVES(name, type, value) \
  int name(type* out) { return *out = (type)(value), 0; }

SUCCEEDS(cuLaunchKernelEx)
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeTiled)
GIVES(cuCtxGetCurrent, void*, 1)
GIVES(cuCtxGetDevice, int, 0)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDevicePrimaryCtxRetain, void*, 1)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cuModuleGetFunction, void*, 1)
GIVES(cuModuleLoadData, void*, 1)

int cuGetErrorString(int error, const char** text) { return *text = "stub", 0; }

// Every pointer passes for one on the device.
int cuPointerGetAttribute(uint64_t* out, int attribute, uint64_t pointer) {
  return *out = pointer, 0;
}

int cuFuncGetAttribute(int* out, int attribute) {
  enum { kMaxThreads = 0 };
  return *out = attribute == kMaxThreads ? 1024 : 0, 0;
}

int cuDeviceGetAttribute(int* out, int attribute) {
  enum { kWarpSize = 10, kProcessors = 16, kSharedBytes = 97 };
  switch (attribute) {
    case kWarpSize: return *out = 32, 0;
    case kProcessors: return *out = 132, 0;
    case kSharedBytes: return *out = 227 * 1024, 0;
    default: return *out = 1 << 16, 0;
  }
}
