// A HIP runtime over host memory. It includes HIP's own header, so its signatures and constants are HIP's.
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

extern "C" {
char entry[64], arguments[4096];
size_t launch[9];  // the grid, the block, shared bytes, the stream and the arguments' size
int open_handles, allocations, refuses_handles;

const char* hipGetErrorString(hipError_t) { return "the mock refuses"; }
hipError_t hipGetLastError() { return hipSuccess; }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  const auto* bytes = static_cast<const unsigned char*>(image);
  const bool is_linked_for_amd = !memcmp(bytes, "\177ELF", 4) && bytes[16] == 3 && bytes[18] == 224;
  *module = reinterpret_cast<hipModule_t>(entry);
  return is_linked_for_amd ? hipSuccess : hipErrorInvalidImage;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  if (module != reinterpret_cast<hipModule_t>(entry)) return hipErrorInvalidValue;
  *function = reinterpret_cast<hipFunction_t>(strdup(name));
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                                 unsigned by, unsigned bz, unsigned shared, hipStream_t stream, void** params,
                                 void** extra) {
  if (params || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
      extra[4] != HIP_LAUNCH_PARAM_END) {
    return hipErrorInvalidValue;
  }
  const size_t size = *static_cast<size_t*>(extra[3]);
  const size_t seen[] = {gx, gy, gz, bx, by, bz, shared, reinterpret_cast<size_t>(stream), size};
  memcpy(launch, seen, sizeof(seen));
  memcpy(arguments, extra[1], size);
  strcpy(entry, reinterpret_cast<char*>(function));
  return hipSuccess;
}

hipError_t hipExtMallocWithFlags(void** address, size_t size, unsigned flags) {
  if (flags != hipDeviceMallocUncached) return hipErrorInvalidValue;
  *address = calloc(size, 1);
  ++allocations;
  return hipSuccess;
}

hipError_t hipFree(void* address) {
  free(address);
  --allocations;
  return hipSuccess;
}

// The address goes last, so that a handle cut short shows.
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address) {
  memcpy(handle->reserved + HIP_IPC_HANDLE_SIZE - sizeof(address), &address, sizeof(address));
  return refuses_handles ? hipErrorMapFailed : hipSuccess;
}

hipError_t hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags) {
  if (flags != hipIpcMemLazyEnablePeerAccess) return hipErrorInvalidValue;
  memcpy(address, handle.reserved + HIP_IPC_HANDLE_SIZE - sizeof(*address), sizeof(*address));
  ++open_handles;
  return hipSuccess;
}

hipError_t hipIpcCloseMemHandle(void*) {
  --open_handles;
  return hipSuccess;
}
}
