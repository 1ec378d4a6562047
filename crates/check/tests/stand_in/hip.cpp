// Stands in for AMD's HIP runtime, over the stand-in for CUDA's driver. It is compiled against HIP's own headers, so Tutti's numbers and
// layouts for HIP must be the real ones.
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "driver.h"

// Calls one of the stand-in's own functions, whose arguments have the same layouts.
#define CU(NAME, ...) call([] { static void* function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), #NAME); return function; }(), ##__VA_ARGS__)

static thread_local int device;

// Threads may outlive the process's destructors.
static auto& recording = *new std::recursive_mutex;
static auto& recorded_on = *new std::map<hipEvent_t, hipStream_t>;
static auto& destroyed = *new std::set<hipStream_t>;

static void note_record(hipEvent_t event, hipStream_t stream) {
  std::lock_guard lock(recording);
  recorded_on[event] = stream;
}

template <class... Argument>
static hipError_t call(void* function, Argument... arguments) {
  if (!machine().visible.empty()) enter_gpu(machine().visible.at(device));
  return hipError_t(reinterpret_cast<int (*)(Argument...)>(function)(arguments...));
}

template <class T, class U>
static hipError_t answer(T* output, U value) { return hipError_t(give(output, value)); }

static hipError_t attribute(void* value, int which, void* address) {
  uint64_t found = 0, kind = 0, *values[] = {&found, &kind};
  CU(cuPointerGetAttributes, 2, std::begin({which, int(HIP_POINTER_ATTRIBUTE_MEMORY_TYPE)}), values, address);
  memcpy(value, &found, which == HIP_POINTER_ATTRIBUTE_DEVICE_POINTER ? 8 : 4);
  return kind ? hipSuccess : hipErrorInvalidValue;
}

static_assert(hipErrorOutOfMemory == int(OUT_OF_MEMORY) && hipErrorNotFound == int(NOT_FOUND) && hipErrorNotReady == int(NOT_READY));
static_assert(hipErrorPeerAccessAlreadyEnabled == int(ALREADY_ENABLED) && hipErrorNotSupported == int(NOT_SUPPORTED));
static_assert(hipStreamCaptureModeRelaxed == 2 && hipStreamCaptureStatusActive == 1 && hipStreamNonBlocking == 1 && hipEventDisableTiming == 2);
static_assert(hipUserObjectNoDestructorSync == 1 && hipGraphUserObjectMove == 1 && (hipHostRegisterPortable | hipHostRegisterMapped) == 3);
static_assert(HIP_POINTER_ATTRIBUTE_MEMORY_TYPE == 2 && HIP_POINTER_ATTRIBUTE_DEVICE_POINTER == 3 && hipMemoryTypeUnregistered == 0);
static_assert(sizeof(hipIpcMemHandle_t) == 64 && hipIpcMemLazyEnablePeerAccess == 1 && sizeof(hipDeviceProp_t) == 1472);

hipError_t hipInit(unsigned flags) { return is_amd = true, CU(cuInit, flags); }
hipError_t hipRuntimeGetVersion(int* version) { return answer(version, HIP_VERSION); }
const char* hipGetErrorString(hipError_t) { return "the stand-in refused"; }
hipError_t hipGetLastError() { return hipSuccess; }

hipError_t hipGetDeviceCount(int* count) { return CU(cuDeviceGetCount, count); }
hipError_t hipGetDevice(int* found) { return answer(found, device); }
hipError_t hipSetDevice(int chosen) { return size_t(chosen) < machine().visible.size() ? answer(&device, chosen) : hipErrorInvalidDevice; }
hipError_t hipDeviceGetName(char* name, int room, hipDevice_t of) { return CU(cuDeviceGetName, name, room, of); }
// All have the same, as the partitions of one GPU may.
hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t) { return answer(uuid, hipUUID{}); }
hipError_t hipDeviceGetPCIBusId(char* text, int room, int of) { return snprintf(text, room, "0000:05:00.%x", machine().visible.at(of)), hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* found, int) { return *found = {}, strcpy(found->gcnArchName, "gfx942:sramecc+:xnack-"), hipSuccess; }
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int) {
  if (which == hipDeviceAttributeMultiprocessorCount) return answer(value, machine().multiprocessors);
  if (which == hipDeviceAttributePciBusId || which == hipDeviceAttributePciDeviceId || which == hipDeviceAttributePciDomainID) return answer(value, 0);
  breach("HIP", "the attribute %d is asked for", which);
}
hipError_t hipDeviceCanAccessPeer(int* can, int of, int peer) { return CU(cuDeviceCanAccessPeer, can, of, peer); }
hipError_t hipExtGetLinkTypeAndHopCount(int of, int peer, uint32_t* link, uint32_t* hops) {
  enum { PCIE = 2, XGMI = 4 };
  return *hops = 1, answer(link, machine().links[machine().visible.at(of)][machine().visible.at(peer)] == Link::NvLink ? XGMI : PCIE);
}
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) { return CU(cuCtxEnablePeerAccess, uintptr_t(machine().visible.at(peer) + 1), flags); }
hipError_t hipDeviceSynchronize() { return CU(cuCtxSynchronize); }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) { return CU(cuModuleLoadData, module, image); }
hipError_t hipModuleGetFunction(hipFunction_t* kernel, hipModule_t module, const char* name) { return CU(cuModuleGetFunction, kernel, module, name); }
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t, int threads, size_t) { return answer(blocks, blocks_per_multiprocessor(threads)); }
hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth, unsigned bytes, hipStream_t stream, void** arguments, void** more) {
  return CU(cuLaunchKernel, kernel, x, y, z, width, height, depth, bytes, stream, arguments, more);
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) { return hipStreamCreateWithPriority(stream, flags, 0); }
hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority) {
  if (hipError_t code = CU(cuStreamCreateWithPriority, stream, flags, priority)) return code;
  std::lock_guard lock(recording);
  return destroyed.erase(*stream), hipSuccess;
}
hipError_t hipStreamDestroy(hipStream_t stream) {
  {
    std::lock_guard lock(recording);
    destroyed.insert(stream);
  }
  return CU(cuStreamDestroy_v2, stream);
}
hipError_t hipStreamQuery(hipStream_t stream) { return CU(cuStreamQuery, stream); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return CU(cuStreamSynchronize, stream); }
hipError_t hipStreamGetDevice(hipStream_t stream, hipDevice_t* found) { return CU(cuStreamGetDevice, stream, found); }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  std::lock_guard lock(recording);
  return destroyed.count(stream) ? hipErrorContextIsDestroyed : CU(cuStreamGetCaptureInfo_v3, stream, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}
static bool is_capturing(hipStream_t stream) {
  hipStreamCaptureStatus status{};
  return stream && !hipStreamIsCapturing(stream, &status) && status;
}
// HIP takes an event for captured if the stream that recorded it has since begun a capture.
static bool seems_captured(hipEvent_t event) {
  std::lock_guard lock(recording);
  return is_capturing(recorded_on[event]);
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  return flags ? hipErrorInvalidValue : seems_captured(event) ? hipErrorStreamCaptureIsolation : CU(cuStreamWaitEvent, stream, event, 0);
}
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) { return CU(cuEventCreate, event, flags); }
hipError_t hipEventDestroy(hipEvent_t event) { return note_record(event, nullptr), CU(cuEventDestroy_v2, event); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  note_record(event, is_capturing(stream) ? nullptr : stream);
  return CU(cuEventRecord, event, stream);
}
hipError_t hipEventQuery(hipEvent_t event) {
  if (seems_captured(event)) breach("captures", "HIP would spoil the capture of the stream that last recorded this event");
  return CU(cuEventQuery, event);
}
hipError_t hipEventElapsedTime(float* time, hipEvent_t start, hipEvent_t end) { return CU(cuEventElapsedTime_v2, time, start, end); }

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) { return CU(cuThreadExchangeStreamCaptureMode, mode); }
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) { return CU(cuStreamBeginCapture_v2, stream, mode); }
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) { return CU(cuStreamEndCapture, stream, graph); }
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id, hipGraph_t* graph, const hipGraphNode_t** tips, size_t* count) {
  return CU(cuStreamGetCaptureInfo_v3, stream, status, id, graph, tips, nullptr, count);
}
hipError_t hipStreamUpdateCaptureDependencies(hipStream_t stream, hipGraphNode_t* tips, size_t count, unsigned flags) {
  return flags == hipStreamSetCaptureDependencies ? CU(cuStreamUpdateCaptureDependencies_v2, stream, tips, nullptr, count) : hipErrorNotSupported;
}
hipError_t hipUserObjectCreate(hipUserObject_t* object, void* owner, hipHostFn_t release, unsigned, unsigned) { return CU(cuUserObjectCreate, object, owner, release); }
hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned, unsigned) { return CU(cuGraphRetainUserObject, graph, object); }
hipError_t hipGraphAddEventRecordNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* after, size_t count, hipEvent_t event) {
  return CU(cuGraphAddEventRecordNode, node, graph, after, count, event);
}
hipError_t hipGraphAddEventWaitNode(hipGraphNode_t* node, hipGraph_t graph, const hipGraphNode_t* after, size_t count, hipEvent_t event) {
  return CU(cuGraphAddEventWaitNode, node, graph, after, count, event);
}
hipError_t hipGraphAddDependencies(hipGraph_t graph, const hipGraphNode_t* from, const hipGraphNode_t* to, size_t count) { return CU(cuGraphAddDependencies_v2, graph, from, to, nullptr, count); }
hipError_t hipGraphRemoveDependencies(hipGraph_t graph, const hipGraphNode_t* from, const hipGraphNode_t* to, size_t count) { return CU(cuGraphRemoveDependencies_v2, graph, from, to, nullptr, count); }
hipError_t hipGraphGetNodes(hipGraph_t graph, hipGraphNode_t* nodes, size_t* count) { return CU(cuGraphGetNodes, graph, nodes, count); }
hipError_t hipGraphKernelNodeGetParams(hipGraphNode_t node, hipKernelNodeParams* found) {
  struct { void* function; dim3 blocks, threads; } kernel;
  if (hipError_t code = CU(cuGraphKernelNodeGetParams_v2, node, &kernel)) return code;
  return *found = {}, answer(&found->gridDim, kernel.blocks);
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long) { return CU(cuGraphInstantiateWithFlags, executable, graph); }
hipError_t hipGraphCreate(hipGraph_t* graph, unsigned) { return CU(cuGraphCreate, graph); }
hipError_t hipGraphDestroy(hipGraph_t graph) { return CU(cuGraphDestroy, graph); }
hipError_t hipGraphUpload(hipGraphExec_t, hipStream_t) { return hipSuccess; }
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) { return CU(cuGraphLaunch, executable, stream); }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return CU(cuGraphExecDestroy, executable); }

hipError_t hipMalloc(void** start, size_t bytes) { return CU(cuMemAlloc_v2, start, bytes); }
hipError_t hipExtMallocWithFlags(void** start, size_t bytes, unsigned flags) {
  if (hipError_t code = hipMalloc(start, bytes)) return code;
  return answer(&mapping_at(*start)->is_uncached, flags == hipDeviceMallocUncached);
}
hipError_t hipMallocManaged(void** start, size_t bytes, unsigned) { return CU(cuMemAllocManaged, start, bytes); }
hipError_t hipMallocAsync(void** start, size_t bytes, hipStream_t stream) { return CU(cuMemAllocAsync, start, bytes, stream); }
hipError_t hipHostMalloc(void** start, size_t bytes, unsigned) { return CU(cuMemHostAlloc, start, bytes); }
hipError_t hipFree(void* start) { return CU(cuMemFree_v2, start); }
hipError_t hipHostRegister(void* start, size_t bytes, unsigned) { return CU(cuMemHostRegister_v2, start, bytes); }
hipError_t hipHostUnregister(void* start) { return CU(cuMemHostUnregister, start); }
hipError_t hipHostGetDevicePointer(void** on_device, void* start, unsigned) { return answer(on_device, start); }
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* start) { return CU(cuIpcGetMemHandle, handle, start); }
hipError_t hipIpcOpenMemHandle(void** start, hipIpcMemHandle_t handle, unsigned) { return CU(cuIpcOpenMemHandle_v2, start, handle); }
hipError_t hipIpcCloseMemHandle(void* start) { return CU(cuIpcCloseMemHandle, start); }
hipError_t hipMemGetAddressRange(hipDeviceptr_t* start, size_t* bytes, hipDeviceptr_t address) { return CU(cuMemGetAddressRange_v2, start, bytes, address); }
hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute which, hipDeviceptr_t address) { return attribute(value, which, address); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  return kind == hipMemcpyDefault ? CU(cuMemcpyAsync, to, from, bytes, stream) : hipErrorInvalidMemcpyDirection;
}
hipError_t hipMemsetD8Async(hipDeviceptr_t start, unsigned char byte, size_t bytes, hipStream_t stream) { return CU(cuMemsetD8Async, start, byte, bytes, stream); }
hipError_t hipMemsetD32Async(hipDeviceptr_t start, int word, size_t count, hipStream_t stream) {
  return CU(cuMemsetD2D32Async, start, sizeof word, word, size_t(1), count, stream);
}
