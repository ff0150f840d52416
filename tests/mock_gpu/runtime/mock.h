// What the parts of the mock share. A CUDA function that no file here defines gets a stub from
// build.py, which returns success and does nothing.
#pragma once

#include <cstddef>

// Tests read and set these by name, through ctypes. README.md says what each one means.
extern "C" {
extern long mock_launches, mock_d2h, mock_syncs, mock_waits;
extern long mock_plans, mock_mallocs, mock_frees;
extern long mock_bool, mock_count, mock_pending, mock_capturing;
}

namespace mock {

// An environment variable. It is read at each use, so that a test may change it as it runs.
long setting(const char* name, long fallback);

// The calling thread's device.
int current_device();

// The bytes that each device has.
size_t capacity();

// A device attribute. The runtime and the driver number these alike.
int attribute(int which);

// Takes bytes from a device, or returns false if it has too few.
bool charge(int device, size_t bytes);
void refund(int device, size_t bytes);

// Address space that costs the host nothing until it is written, or null.
void* reserve_addresses(size_t bytes);

// A number that has not been handed out before, and that looks like an aligned pointer.
long unique_id();

template <typename Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(unique_id());
}

}  // namespace mock
