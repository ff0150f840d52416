// cuDNN: convolutions and attention through its graph API, batch norm, and recurrent layers.
// Workspace sizes are made up, as the real ones are the library's secret.
#include <cudnn.h>

#include <algorithm>
#include <array>
#include <map>

#include "mock.h"

namespace {

constexpr cudnnStatus_t kOk = CUDNN_STATUS_SUCCESS;

template <typename Value>
cudnnStatus_t answer(Value* out, Value value) {
  if (out) *out = value;
  return kOk;
}

template <typename Handle>
cudnnStatus_t create(Handle* handle) {
  return answer(handle, mock::new_handle<Handle>());
}

// The recurrent layer that was described last. It is taken to be fp32, to run in one direction,
// and to be as wide as its input, so that all its matrices are square. They come before its biases.
struct Recurrent {
  size_t matrices_per_layer, width, layers;

  size_t matrices() const { return layers * matrices_per_layer; }
};
thread_local Recurrent recurrent;

// The shapes of the weights that cudnnGetRNNWeightParams has described.
thread_local std::map<cudnnTensorDescriptor_t, std::array<int, 3>> weight_shapes;

}  // namespace

extern "C" {

size_t cudnnGetVersion() { return CUDNN_VERSION; }

size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int* value) {
  if (part == MAJOR_VERSION) return answer(value, CUDNN_MAJOR);
  return answer(value, part == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL);
}

const char* cudnnGetErrorString(cudnnStatus_t) { return "an error of the mock cuDNN"; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return create(handle); }

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) {
  return create(tensor);
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) {
  return answer(stream, cudaStream_t{});
}

// The graph API

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  mock_plans += type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
  return create(descriptor);
}

// Every graph has one engine, without knobs or notes that would make PyTorch pass it over.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  const bool is_empty = type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE ||
                        type == CUDNN_TYPE_CHAR || name == CUDNN_ATTR_ENGINE_KNOB_INFO ||
                        name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
  answer(count, int64_t{is_empty ? 0 : 1});
  if (!room) return kOk;
  if (type == CUDNN_TYPE_INT32) return answer(static_cast<int32_t*>(values), 0);
  if (type != CUDNN_TYPE_INT64) return kOk;
  int64_t value = 0;
  if (name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT) value = 1;
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) value = mock::setting("MOCK_WORKSPACE", 0);
  return answer(static_cast<int64_t*>(values), value);
}

// Batch norm

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnActivationDescriptor_t, size_t* bytes) {
  return answer(bytes, size_t{0});
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnTensorDescriptor_t,
    cudnnTensorDescriptor_t, cudnnTensorDescriptor_t, cudnnActivationDescriptor_t, size_t* bytes) {
  return answer(bytes, size_t{0});
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
    cudnnTensorDescriptor_t, size_t* bytes) {
  return answer(bytes, size_t{0});
}

// Recurrent layers

cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t, cudnnRNNAlgo_t, cudnnRNNMode_t cell,
                                       cudnnRNNBiasMode_t, cudnnDirectionMode_t,
                                       cudnnRNNInputMode_t, cudnnDataType_t, cudnnDataType_t,
                                       cudnnMathType_t, int32_t, int32_t width, int32_t,
                                       int32_t layers, cudnnDropoutDescriptor_t, uint32_t) {
  const size_t gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  recurrent = {2 * gates, static_cast<size_t>(width), static_cast<size_t>(layers)};
  return kOk;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t, size_t* bytes) {
  const size_t width = recurrent.width;
  return answer(bytes, sizeof(float) * recurrent.matrices() * (width * width + width));
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t, int32_t layer, size_t,
                                      const void* space, int32_t index_in_layer,
                                      cudnnTensorDescriptor_t matrix, void** matrix_address,
                                      cudnnTensorDescriptor_t bias, void** bias_address) {
  const int width = recurrent.width;
  const size_t index = layer * recurrent.matrices_per_layer + index_in_layer;
  float* matrices = static_cast<float*>(const_cast<void*>(space));
  float* biases = matrices + recurrent.matrices() * width * width;
  if (matrix) {
    weight_shapes[matrix] = {1, width, width};
    *matrix_address = matrices + index * width * width;
  }
  if (bias) {
    weight_shapes[bias] = {1, width, 1};
    *bias_address = biases + index * width;
  }
  return kOk;
}

cudnnStatus_t cudnnGetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, int, cudnnDataType_t* type,
                                         int* rank, int* sizes, int* strides) {
  const auto& shape = weight_shapes[tensor];
  *type = CUDNN_DATA_FLOAT;
  *rank = shape.size();
  std::copy(shape.begin(), shape.end(), sizes);
  std::fill_n(strides, shape.size(), 1);  // PyTorch does not read them.
  return kOk;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t, cudnnForwardMode_t,
                                        cudnnRNNDataDescriptor_t, size_t* workspace,
                                        size_t* kept_for_backward) {
  answer(workspace, size_t{8 << 20});
  return answer(kept_for_backward, size_t{64 << 20});
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t, size_t* bytes) {
  return answer(bytes, size_t{2 << 20});
}

}  // extern "C"
