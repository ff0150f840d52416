// Device and pinned memory. Blocks are real address ranges that nothing writes to, so a card of
// 80 GiB fits on a small host.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>

#include "mock.h"

namespace {

constexpr int kHost = -1;

struct Block {
  size_t bytes;
  int device;
};

struct Ledger {
  std::recursive_mutex lock;
  std::map<const char*, Block> blocks;  // By address.
  std::map<int, size_t> used;           // By device.
};

// Never destroyed, because PyTorch frees memory while the process exits.
Ledger& ledger() {
  static Ledger* only = new Ledger;
  return *only;
}

// The extra byte gives an empty block an address too.
size_t mapped(size_t bytes) { return bytes + 1; }

cudaError_t allocate(void** address, size_t bytes, int device) {
  std::lock_guard guard(ledger().lock);
  if (device != kHost && !mock::charge(device, bytes)) return cudaErrorMemoryAllocation;
  *address = mock::reserve_addresses(mapped(bytes));
  if (!*address) {
    if (device != kHost) mock::refund(device, bytes);
    return cudaErrorMemoryAllocation;
  }
  ledger().blocks[static_cast<char*>(*address)] = {bytes, device};
  mock_mallocs += device != kHost;
  return cudaSuccess;
}

cudaError_t release(void* address) {
  if (!address) return cudaSuccess;
  std::lock_guard guard(ledger().lock);
  auto entry = ledger().blocks.extract(static_cast<char*>(address));
  if (!entry) return cudaErrorInvalidValue;
  const auto [bytes, device] = entry.mapped();
  munmap(address, mapped(bytes));
  if (device != kHost) mock::refund(device, bytes);
  mock_frees += device != kHost;
  return cudaSuccess;
}

}  // namespace

bool mock::charge(int device, size_t bytes) {
  std::lock_guard guard(ledger().lock);
  if (ledger().used[device] + bytes > capacity()) return false;
  ledger().used[device] += bytes;
  return true;
}

void mock::refund(int device, size_t bytes) {
  std::lock_guard guard(ledger().lock);
  ledger().used[device] -= bytes;
}

void* mock::reserve_addresses(size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  return address == MAP_FAILED ? nullptr : address;
}

extern "C" {

long mock_pinned;
void (*mock_on_copy)(cudaStream_t, void*, const void*, size_t);

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return allocate(address, bytes, mock::current_device());
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  return allocate(address, bytes, kHost);
}

cudaError_t cudaHostRegister(void*, size_t bytes, unsigned) {
  if (mock_pinned + bytes > static_cast<size_t>(mock::setting("MOCK_PIN_MIB", 1L << 30)) << 20) {
    return cudaErrorMemoryAllocation;
  }
  mock_pinned += bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) { return release(address); }

cudaError_t cudaFreeHost(void* address) { return release(address); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard guard(ledger().lock);
  const size_t used = ledger().used[mock::current_device()];
  *total = mock::capacity();
  *free = used < *total ? *total - used : 0;  // A test may have shrunk the card.
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  const char* address = static_cast<const char*>(pointer);
  std::lock_guard guard(ledger().lock);
  auto after = ledger().blocks.upper_bound(address);
  if (after == ledger().blocks.begin()) return cudaSuccess;
  const auto& [start, block] = *std::prev(after);
  if (address < start + block.bytes) {
    found->type = block.device == kHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    found->device = block.device == kHost ? 0 : block.device;
  }
  return cudaSuccess;
}

// No data moves. The host reads `mock_bool` for a single byte, `mock_count` for the width of one
// int32 or int64, and otherwise zeros, which are valid as sizes and indices. Large destinations
// are left alone, so that they take no real memory.
cudaError_t cudaMemcpy(void* destination, const void*, size_t bytes, cudaMemcpyKind kind) {
  ++mock_launches;
  if (kind != cudaMemcpyDeviceToHost) return cudaSuccess;
  ++mock_d2h;
  if (mock_capturing) return cudaErrorStreamCaptureUnsupported;
  if (bytes == sizeof(int32_t)) {
    const int32_t count = mock_count;
    std::memcpy(destination, &count, bytes);
  } else if (bytes == sizeof(int64_t)) {
    const int64_t count = mock_count;
    std::memcpy(destination, &count, bytes);
  } else if (bytes < (1 << 20)) {
    std::memset(destination, bytes == 1 ? mock_bool : 0, bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  if (mock_on_copy) mock_on_copy(stream, destination, source, bytes);
  return cudaMemcpy(destination, source, bytes, kind);
}

}  // extern "C"
