// The card's identity: one or more H100s, as the CUDA runtime describes them.
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "mock.h"

extern "C" {
long mock_launches, mock_d2h, mock_syncs, mock_waits;
long mock_plans, mock_mallocs, mock_frees;
long mock_bool = 1, mock_count, mock_pending, mock_capturing;
}

namespace {

thread_local int selected_device = 0;

cudaDeviceProp properties() {
  cudaDeviceProp card{};
  std::strcpy(card.name, "mock H100");
  card.major = mock::setting("MOCK_MAJOR", 9);
  card.totalGlobalMem = mock::capacity();
  card.multiProcessorCount = 132;
  card.warpSize = 32;
  card.maxThreadsPerBlock = card.maxThreadsDim[0] = card.maxThreadsDim[1] = 1024;
  card.maxThreadsDim[2] = 64;
  card.maxThreadsPerMultiProcessor = 2048;
  card.maxBlocksPerMultiProcessor = 32;
  card.maxGridSize[0] = 2147483647;
  card.maxGridSize[1] = card.maxGridSize[2] = 65535;
  card.sharedMemPerBlock = 48 << 10;
  card.sharedMemPerBlockOptin = 227 << 10;
  card.sharedMemPerMultiprocessor = 228 << 10;
  card.regsPerBlock = card.regsPerMultiprocessor = 65536;
  card.l2CacheSize = 50 << 20;
  card.memoryBusWidth = 5120;
  card.unifiedAddressing = 1;
  return card;
}

}  // namespace

long mock::setting(const char* name, long fallback) {
  const char* value = std::getenv(name);
  return value ? std::atol(value) : fallback;
}

int mock::current_device() { return selected_device; }

size_t mock::capacity() { return static_cast<size_t>(setting("MOCK_MIB", 81559)) << 20; }

long mock::unique_id() {
  static std::atomic<long> last{4096};
  return last += 64;
}

int mock::attribute(int which) {
  const cudaDeviceProp card = properties();
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return card.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return card.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return card.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return card.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return card.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return card.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return card.maxGridSize[2];
    case cudaDevAttrMaxSharedMemoryPerBlock: return card.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return card.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card.sharedMemPerMultiprocessor;
    case cudaDevAttrWarpSize: return card.warpSize;
    case cudaDevAttrMaxRegistersPerBlock: return card.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return card.regsPerMultiprocessor;
    case cudaDevAttrGlobalMemoryBusWidth: return card.memoryBusWidth;
    case cudaDevAttrMultiProcessorCount: return card.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return card.maxThreadsPerMultiProcessor;
    case cudaDevAttrComputeCapabilityMajor: return card.major;
    case cudaDevAttrComputeCapabilityMinor: return card.minor;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1980000;  // kHz
    case 128: return 0;  // The driver's "has fabric handles", which would need a real fabric.
    default: return 1;   // Most of the rest ask whether a feature is there.
  }
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  *count = mock::setting("MOCK_GPUS", 1);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = selected_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  selected_device = device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = properties();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = mock::attribute(which);
  return cudaSuccess;
}

// PyTorch sizes its launches from the next two answers, and divides by them.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = 90;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    default: return "an error of the mock GPU";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Each library registers its kernels as it loads, and keeps the handle.
void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

}  // extern "C"
