// Streams, events and CUDA graphs. Work is done as soon as it is launched, so waits only count.
#include <cuda_runtime_api.h>

#include "mock.h"

namespace {

cudaStream_t captured_stream;  // Meaningful while `mock_capturing` holds the capture's id.

cudaError_t host_waits() {
  ++mock_syncs;
  return mock_capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

template <typename Handle>
cudaError_t create(Handle* handle) {
  *handle = mock::new_handle<Handle>();
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return create(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() { return host_waits(); }

cudaError_t cudaStreamSynchronize(cudaStream_t) { return host_waits(); }

cudaError_t cudaEventSynchronize(cudaEvent_t) { return host_waits(); }

cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) {
  ++mock_waits;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }

cudaError_t cudaEventQuery(cudaEvent_t) { return mock_pending ? cudaErrorNotReady : cudaSuccess; }

// Not zero, because autotuners divide by it.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 0.01f;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  captured_stream = stream;
  mock_capturing = mock::unique_id();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  mock_capturing = 0;
  return create(graph);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool active = mock_capturing && stream == captured_stream;
  *status = active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  cudaStreamIsCapturing(stream, status);
  if (id) *id = *status == cudaStreamCaptureStatusActive ? mock_capturing : 0;
  return cudaSuccess;
}

// PyTorch warns about a graph without nodes.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t,
                                          unsigned long long) {
  return create(executable);
}

}  // extern "C"
