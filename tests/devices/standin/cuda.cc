// A stand-in for the CUDA runtime, the driver and cuBLAS, under the real onnxruntime-gpu.
//
// Allocations and copies are real, and the host crashes if it reads device memory. Kernels do nothing, so no number
// means anything. What this file leaves out succeeds and does nothing: see build.sh.
//
// The machine is set by the environment: STANDIN_CARDS, STANDIN_MEMORY_MB, STANDIN_CAPABILITY (such as 75), and
// STANDIN_DRIVER_ERROR (a cudaError).

#include <driver_types.h>
#include <sys/mman.h>
#include <vector_types.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>

namespace {

constexpr size_t kAddressSpace = size_t{1} << 38, kPage = 4096;
// What a download of one int64 reads. It is a Loop's number of turns, which stale memory would make endless.
constexpr int64_t kTurns = 2;
constexpr int kVersion = 13000, kCapability = 89, kSharedBytes = 48 << 10;  // an RTX 40 under CUDA 13

long Setting(const char* name, long fallback) {
  const char* text = std::getenv(name);
  return text ? std::atol(text) : fallback;
}

char* Reserve(int protection) {
  return static_cast<char*>(mmap(nullptr, kAddressSpace, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

struct Machine {
  // Device pointers lie in `addresses`, which cannot be read. Their bytes lie at the same offset in `contents`.
  char* addresses = Reserve(PROT_NONE);
  char* contents = Reserve(PROT_READ | PROT_WRITE);
  size_t top = 0, used = 0;
  std::map<void*, size_t> blocks;
  std::map<const void*, std::string> kernels;
  std::string trace;
  bool capturing = false;
  int card = 0;
  cudaError_t last_error = cudaSuccess;
};

// Never destroyed: onnxruntime still calls in while the process exits.
Machine& machine = *new Machine;

struct LaunchShape {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
thread_local LaunchShape pending;

void Record(const std::string& event) { machine.trace += event + "\n"; }
cudaError_t Fail(cudaError_t error) { return machine.last_error = error; }
size_t Capacity() { return static_cast<size_t>(Setting("STANDIN_MEMORY_MB", 24 << 10)) << 20; }
int Capability() { return Setting("STANDIN_CAPABILITY", kCapability); }
cudaError_t DriverStatus() { return static_cast<cudaError_t>(Setting("STANDIN_DRIVER_ERROR", cudaSuccess)); }

bool OnDevice(const void* pointer) { return pointer >= machine.addresses && pointer < machine.addresses + kAddressSpace; }

char* Bytes(const void* pointer) {
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  return OnDevice(pointer) ? machine.contents + (address - machine.addresses) : address;
}

cudaError_t Copy(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows) {
  const char* kind = OnDevice(from) ? (OnDevice(to) ? "copy " : "download ") : (OnDevice(to) ? "upload " : nullptr);
  if (kind) Record(kind + std::to_string(width * rows));
  for (size_t row = 0; row < rows; ++row) std::memmove(Bytes(to) + row * to_pitch, Bytes(from) + row * from_pitch, width);
  if (OnDevice(from) && !OnDevice(to) && width * rows == sizeof kTurns) std::memcpy(to, &kTurns, sizeof kTurns);
  return cudaSuccess;
}

cudaError_t Launch(const void* kernel, dim3 grid) {
  Record("launch " + machine.kernels[kernel]);
  return grid.x && grid.y && grid.z ? cudaSuccess : Fail(cudaErrorInvalidConfiguration);
}

// Waiting is an error during a capture, and ends it.
cudaError_t Wait() { return std::exchange(machine.capturing, false) ? cudaErrorStreamCaptureUnsupported : cudaSuccess; }

template <typename Value, typename Given>
cudaError_t Answer(Value* result, Given value) {
  *result = value;
  return cudaSuccess;
}

cudaError_t NewHandle(void** handle) { return Answer(handle, std::calloc(1, 64)); }

}  // namespace

// C has no name mangling, so a definition may leave out the trailing parameters that it does not read.
extern "C" {

// Returns the events since the last call, one a line.
const char* standin_take_trace() {
  static std::string& taken = *new std::string;
  taken.swap(machine.trace);
  machine.trace.clear();
  return taken.c_str();
}

// The card

int cudaGetDeviceCount(int* count) {
  *count = Setting("STANDIN_CARDS", 1);
  return DriverStatus();
}
int cudaGetDevice(int* card) {
  *card = machine.card;
  return DriverStatus();
}
int cudaSetDevice(int card) {
  if (card < 0 || card >= Setting("STANDIN_CARDS", 1)) return Fail(cudaErrorInvalidDevice);
  machine.card = card;
  return DriverStatus();
}
int cuInit() { return DriverStatus(); }
int cuDeviceGet(int* device, int card) { return Answer(device, card); }
int cudaDriverGetVersion(int* version) { return Answer(version, kVersion); }
int cudaRuntimeGetVersion(int* version) { return Answer(version, kVersion); }
int cudaGetDriverEntryPointByVersion() { return cudaErrorNotSupported; }

int cudaGetDeviceProperties(cudaDeviceProp* card) {
  *card = {};
  std::strcpy(card->name, "stand-in");
  card->major = Capability() / 10;
  card->minor = Capability() % 10;
  card->totalGlobalMem = Capacity();
  card->unifiedAddressing = 1;
  card->l2CacheSize = 72 << 20;
  card->warpSize = 32;
  card->multiProcessorCount = 128;
  card->maxBlocksPerMultiProcessor = 24;
  card->maxThreadsPerMultiProcessor = 1536;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxGridSize[0] = 0x7fffffff;
  card->maxGridSize[1] = card->maxGridSize[2] = 0xffff;
  card->regsPerBlock = card->regsPerMultiprocessor = 64 << 10;
  card->sharedMemPerBlock = kSharedBytes;
  card->sharedMemPerBlockOptin = 99 << 10;
  card->sharedMemPerMultiprocessor = 100 << 10;
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute) {
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return Answer(value, card.major);
    case cudaDevAttrComputeCapabilityMinor: return Answer(value, card.minor);
    case cudaDevAttrWarpSize: return Answer(value, card.warpSize);
    case cudaDevAttrMultiProcessorCount: return Answer(value, card.multiProcessorCount);
    case cudaDevAttrMaxThreadsPerBlock: return Answer(value, card.maxThreadsPerBlock);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return Answer(value, card.maxThreadsPerMultiProcessor);
    case cudaDevAttrMaxGridDimX: return Answer(value, card.maxGridSize[0]);
    case cudaDevAttrMaxGridDimY: return Answer(value, card.maxGridSize[1]);
    case cudaDevAttrMaxGridDimZ: return Answer(value, card.maxGridSize[2]);
    case cudaDevAttrMaxSharedMemoryPerBlock: return Answer(value, card.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return Answer(value, card.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return Answer(value, card.sharedMemPerMultiprocessor);
    default: return Answer(value, 0);
  }
}
// The driver numbers its attributes as the runtime does.
int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute) { return cudaDeviceGetAttribute(value, attribute); }

// Errors

int cudaPeekAtLastError() { return machine.last_error; }
int cudaGetLastError() {
  cudaError_t error = machine.last_error;
  machine.last_error = cudaSuccess;
  return error;
}
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInsufficientDriver: return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "unknown error";
  }
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Memory

int cudaMalloc(void** pointer, size_t size) {
  if (machine.used + size > Capacity()) return Fail(cudaErrorMemoryAllocation);
  Record("allocate " + std::to_string(machine.card));
  *pointer = machine.addresses + machine.top;
  machine.blocks[*pointer] = size;
  machine.top += (size / kPage + 2) * kPage;
  machine.used += size;
  return cudaSuccess;
}
int cudaFree(void* pointer) {
  if (auto block = machine.blocks.extract(pointer)) {
    machine.used -= block.mapped();
    madvise(Bytes(pointer), block.mapped(), MADV_DONTNEED);
  }
  return cudaSuccess;
}
int cudaMallocFromPoolAsync(void** pointer, size_t size) { return cudaMalloc(pointer, size); }
int cudaFreeAsync(void* pointer) { return cudaFree(pointer); }
int cudaMallocHost(void** pointer, size_t size) { return Answer(pointer, std::aligned_alloc(kPage, (size / kPage + 1) * kPage)); }
int cudaHostAlloc(void** pointer, size_t size) { return cudaMallocHost(pointer, size); }
int cudaHostGetDevicePointer(void** device, void* host) { return Answer(device, host); }
int cudaFreeHost(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}
int cudaMemGetInfo(size_t* free, size_t* total) {
  *free = Capacity() - machine.used;
  return Answer(total, Capacity());
}
int cuMemGetInfo_v2(size_t* free, size_t* total) { return cudaMemGetInfo(free, total); }
int cuDeviceTotalMem_v2(size_t* total) { return Answer(total, Capacity()); }
int cudaPointerGetAttributes(cudaPointerAttributes* attributes, void* pointer) {
  *attributes = {};
  return Answer(&attributes->type, OnDevice(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered);
}

int cudaMemcpy(void* to, const void* from, size_t size) { return Copy(to, 0, from, 0, size, 1); }
int cudaMemcpyAsync(void* to, const void* from, size_t size) { return Copy(to, 0, from, 0, size, 1); }
int cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t rows) {
  return Copy(to, to_pitch, from, from_pitch, width, rows);
}
int cudaMemset(void* to, int byte, size_t size) {
  std::memset(Bytes(to), byte, size);
  return cudaSuccess;
}
int cudaMemsetAsync(void* to, int byte, size_t size) { return cudaMemset(to, byte, size); }
// The one symbol that is read holds the shared memory that the XQA kernel needs.
int cudaMemcpyFromSymbol(void* to, const void*, size_t size) {
  std::memset(to, 0, size);
  return size == sizeof(int) ? Answer(static_cast<int*>(to), kSharedBytes) : cudaSuccess;
}

// Kernels

void* __cudaRegisterFatBinary() { return std::calloc(1, 64); }
void __cudaRegisterFunction(void*, const void* kernel, const char* name) { machine.kernels[kernel] = name; }
int __cudaGetKernel(const void** handle, const void* kernel) { return Answer(handle, kernel); }
int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  return Answer(&pending, LaunchShape{grid, block, shared, stream});
}
int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pending.grid;
  *block = pending.block;
  *shared = pending.shared;
  return Answer(stream, pending.stream);
}
int __cudaLaunchKernel(const void* kernel, dim3 grid) { return Launch(kernel, grid); }
int cudaLaunchKernel(const void* kernel, dim3 grid) { return Launch(kernel, grid); }
int cudaLaunchCooperativeKernel(const void* kernel, dim3 grid) { return Launch(kernel, grid); }
int cudaLaunchKernelExC(const cudaLaunchConfig_t* shape, const void* kernel) { return Launch(kernel, shape->gridDim); }
int cudaLaunchHostFunc(void*, void (*function)(void*), void* argument) {
  function(argument);
  return cudaSuccess;
}
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return Answer(blocks, 2); }
int cudaFuncGetAttributes(cudaFuncAttributes* kernel) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = Capability();
  return cudaSuccess;
}

#define LAUNCHES(name) \
  int name() { return Record("launch " #name), 0; }
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmBatchedEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgeam)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmBatched)
LAUNCHES(cublasSgemmStridedBatched)
int cublasGetMathMode(void*, int* mode) { return Answer(mode, 0); }

// Streams and graphs

int cudaDeviceSynchronize() { return Wait(); }
int cudaStreamSynchronize() { return Wait(); }
int cudaEventSynchronize() { return Wait(); }
int cudaStreamBeginCapture() { return Answer(&machine.capturing, true); }
int cudaStreamIsCapturing(void*, int* status) { return Answer(status, machine.capturing); }
int cudaStreamEndCapture(void*, void** graph) {
  machine.capturing = false;
  return NewHandle(graph);
}
int cudaGraphLaunch() { return Record("replay graph"), cudaSuccess; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return Answer(least, *greatest = 0); }

#define CREATES(name) \
  int name(void** handle) { return NewHandle(handle); }
CREATES(cuCtxGetCurrent)
CREATES(cuDevicePrimaryCtxRetain)
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
CREATES(cudaGraphInstantiate)
CREATES(cudaLibraryGetKernel)
CREATES(cudaLibraryLoadData)
CREATES(cudaMemPoolCreate)
CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)

}  // extern "C"
