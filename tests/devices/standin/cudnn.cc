// A stand-in for as much of cuDNN as reductions and Softmax use. It computes nothing.

#include <cstdlib>

#define CREATES(name) \
  int name(void** handle) { return *handle = std::calloc(1, 64), 0; }
#define SUCCEEDS(name) \
  int name() { return 0; }

extern "C" {

size_t cudnnGetVersion() { return 91000; }
int cudnnGetReductionWorkspaceSize(void*, void*, void*, void*, size_t* size) { return *size = 0; }
int cudnnGetReductionIndicesSize(void*, void*, void*, void*, size_t* size) { return *size = 0; }
CREATES(cudnnCreate)
CREATES(cudnnCreateReduceTensorDescriptor)
CREATES(cudnnCreateTensorDescriptor)
SUCCEEDS(cudnnDestroy)
SUCCEEDS(cudnnDestroyReduceTensorDescriptor)
SUCCEEDS(cudnnDestroyTensorDescriptor)
SUCCEEDS(cudnnReduceTensor)
SUCCEEDS(cudnnSetReduceTensorDescriptor)
SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnSetTensorNdDescriptor)
SUCCEEDS(cudnnSoftmaxForward)

}  // extern "C"
