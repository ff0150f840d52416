// cuBLAS. PyTorch allocates its workspaces itself, one for each handle and stream, so they are
// as large as on a real card. pip does not install all that cuBLAS's headers include, so the
// types are spelled out here.
#include "mock.h"

namespace {

using Handle = void*;
using Status = int;
constexpr Status kOk = 0;

// The size of cublasLtMatmulHeuristicResult_t. All zeros mean "usable, with no workspace".
struct Algorithm {
  char bytes[96];
};

}  // namespace

extern "C" {

Status cublasCreate_v2(Handle* handle) {
  *handle = mock::new_handle<Handle>();
  return kOk;
}

Status cublasLtCreate(Handle* handle) { return cublasCreate_v2(handle); }

size_t cublasLtGetVersion() { return 130101; }

// Every product has one algorithm.
Status cublasLtMatmulAlgoGetHeuristic(Handle, Handle /*product*/, Handle /*a*/, Handle /*b*/,
                                      Handle /*c*/, Handle /*d*/, Handle /*preference*/,
                                      int /*room*/, Algorithm* algorithms, int* count) {
  algorithms[0] = {};
  *count = 1;
  return kOk;
}

}  // extern "C"
