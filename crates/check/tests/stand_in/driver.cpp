// Stands in for the CUDA driver, strictly: what a real one would get wrong in silence ends the process with the name of a rule.
//
// This has devices, contexts, modules and launches. driver.h says where the rest is, and machine.h what it poses as.
#include "driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

// A primary context is one more than its GPU, and a second one MOST_GPUS more than that.
static thread_local struct Contexts : std::vector<uintptr_t> {
  Contexts() : vector{0} {}
  ~Contexts() {
    if (size() != 1) breach("contexts", "a thread ends with a context that it has pushed");
  }
} contexts;

bool is_amd;

void enter_gpu(int gpu) { contexts.back() = gpu + 1; }

int current_gpu(const char* call) {
  if (!contexts.back()) breach("contexts", "%s needs a current context", call);
  return (contexts.back() - 1) % MOST_GPUS;
}

bool is_in_second_context() { return contexts.back() > MOST_GPUS; }

static std::atomic<bool> enabled[MOST_GPUS][MOST_GPUS];
bool has_enabled_access(int gpu, int peer) { return enabled[gpu][peer]; }

void wait_for_kernels(const char* call, int gpu) {
  auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(machine().patience);
  for (auto& mark : mark_streams(gpu))
    for (; !mark->is_passed; usleep(100))
      if (std::chrono::steady_clock::now() > limit) breach("implicit waits", "%s waits for the kernels of GPU %d, and one does not end", call, gpu);
}

static std::atomic<int> holders[1 + 2 * MOST_GPUS];

void hold_up_for_kernels(const char* call) {
  holders[contexts.back()] += machine().holds_up;
  wait_for_kernels(call, current_gpu(call));
  holders[contexts.back()] -= machine().holds_up;
}

void wait_while_held_up() {
  while (holders[contexts.back()]) usleep(100);
}

struct Module {
  int gpu;
  // An image is the path of a folder with the sources, unless it was made for a real GPU.
  std::string image;
  std::once_flag once;
  void* library;

  void* symbol(const char* name) {
    if (image[0] != '/') breach("kernels", "`%s` was compiled ahead, so it cannot run here", name);
    std::call_once(once, [&] {
      std::string file = machine().gpus > 1 ? "checked.so" : "module.so", path = image + "/" + file;
      if (access(path.c_str(), R_OK) && system(("python3 -I '" SOURCES "/compile.py' '" + path + "'").c_str())) abort();
      // Each load has variables of its own.
      std::string copy = "/proc/self/fd/" + std::to_string(memfd_create("module", MFD_CLOEXEC));
      std::ofstream(copy) << std::ifstream(path).rdbuf();
      Dl_info self;
      dladdr(reinterpret_cast<void*>(current_gpu), &self), dlopen(self.dli_fname, RTLD_NOW | RTLD_GLOBAL);
      if (!(library = dlopen(copy.c_str(), RTLD_NOW))) fprintf(stderr, "stand-in: %s\n", dlerror()), abort();
    });
    return dlsym(library, name);
  }
  bool does_nothing() const { return image.find("()\n{\n    ret;\n}") != image.npos; }
};

struct Function {
  Module* module;
  std::string name;
};

struct LaunchConfig {
  Index grid, block;
  unsigned shared_bytes;
  Stream* stream;
  const int* first_attribute;
  unsigned attributes;
};

static bool is_ordinal(int ordinal) { return size_t(ordinal) < machine().visible.size(); }
static int gpu_at(int ordinal) { return machine().visible.at(ordinal); }

extern "C" {

int cuInit(unsigned) { return machine().visible.empty() ? NO_DEVICE : 0; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuGetErrorString(int, const char** text) { return give(text, "the stand-in refused"); }
int cuGetErrorName(int code, const char** text) { return cuGetErrorString(code, text); }
int cuDeviceGetCount(int* count) { return give(count, machine().visible.size()); }
int cuDeviceGet(int* device, int ordinal) { return is_ordinal(ordinal) ? give(device, ordinal) : INVALID_DEVICE; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "stand-in"), 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, gpu_at(device) + 1, 16), 0; }
int cuDeviceCanAccessPeer(int* can, int device, int peer) { return give(can, device != peer && machine().grants_access(gpu_at(device), gpu_at(peer))); }
int cuDeviceGetP2PAttribute(int* value, int attribute, int device, int peer) {
  enum { ACCESS = 2, NATIVE_ATOMICS = 3 };
  if (device == peer) return INVALID_DEVICE;
  if (attribute == ACCESS) return cuDeviceCanAccessPeer(value, device, peer);
  return give(value, attribute == NATIVE_ATOMICS && machine().links[gpu_at(device)][gpu_at(peer)] == Link::NvLink);
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, VIRTUAL_MEMORY = 102, RDMA = 110, POOLS = 115, MULTICAST = 132, MPS = 133 };
  switch (attribute) {
    case MULTIPROCESSORS: return give(value, machine().multiprocessors);
    case MAJOR: return give(value, machine().arch[gpu_at(device)] / 10);
    case MINOR: return give(value, machine().arch[gpu_at(device)] % 10);
    case MULTICAST: return give(value, machine().has_multicast);
    case VIRTUAL_MEMORY: case RDMA: return give(value, machine().has_virtual_memory);
    case MPS: return give(value, machine().has_mps);
    default: return give(value, attribute == POOLS);
  }
}

int cuDevicePrimaryCtxRetain(uintptr_t* context, int device) { return is_ordinal(device) ? give(context, gpu_at(device) + 1) : INVALID_DEVICE; }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxCreate_v2(uintptr_t* context, unsigned, int device) { return contexts.push_back(gpu_at(device) + 1 + MOST_GPUS), give(context, contexts.back()); }
int cuCtxGetDevice(int* device) { return contexts.back() ? give(device, machine().ordinal_of(current_gpu(__func__))) : INVALID_CONTEXT; }
int cuCtxGetId(uintptr_t context, uint64_t* id) { return give(id, context); }
int cuCtxGetCurrent(uintptr_t* context) { return give(context, contexts.back()); }
int cuCtxSetCurrent(uintptr_t context) { return give(&contexts.back(), context); }
int cuCtxPushCurrent_v2(uintptr_t context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(uintptr_t* context) {
  if (contexts.size() == 1) breach("contexts", "a thread pops a context that it has not pushed");
  return give(context, contexts.back()), contexts.pop_back(), 0;
}
int cuCtxSynchronize() { return check_beside_captures(__func__), wait_for_kernels(__func__, current_gpu(__func__)), 0; }
int cuCtxEnablePeerAccess(uintptr_t context, unsigned) {
  int gpu = current_gpu(__func__), peer = context - 1;
  return gpu == peer ? INVALID_CONTEXT : !machine().grants_access(gpu, peer) ? NO_PEER_ACCESS : enabled[gpu][peer].exchange(true) ? ALREADY_ENABLED : 0;
}

int cuModuleLoadData(Module** module, const char* image) {
  return hold_up_for_kernels(__func__), give(module, new Module{current_gpu(__func__), image, {}, {}});
}
int cuModuleGetFunction(Function** function, Module* module, const char* name) { return give(function, new Function{module, name}); }
int cuFuncGetModule(Module** module, Function* function) { return give(module, function->module); }
// It loads nothing lazily, so it lists no kernel as yet to be loaded.
int cuModuleGetFunctionCount(unsigned* count) { return give(count, 0u); }
int cuModuleEnumerateFunctions() { return 0; }
int cuFuncLoad() { return 0; }
int cuLibraryGetModule() { return NOT_SUPPORTED; }
int cuModuleGetGlobal_v2(void** address, size_t* bytes, Module* module, const char* name) {
  Dl_info info;
  ElfW(Sym)* symbol;
  if (!(*address = module->symbol(name))) return NOT_FOUND;
  return dladdr1(*address, &info, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT), give(bytes, symbol->st_size);
}
int cuFuncGetAttribute(int* value) { return give(value, 0); }
int cuFuncSetAttribute() { return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int threads, size_t) { return give(blocks, blocks_per_multiprocessor(threads)); }

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void**) {
  enum { STARTS_EARLY = 6 };
  int gpu = current_gpu(__func__);
  if (function->module->gpu != gpu || gpu_of(config->stream) != gpu)
    breach("contexts", "`%s` of GPU %d is launched on a stream of GPU %d, while GPU %d is current", function->name.c_str(), function->module->gpu, gpu_of(config->stream), gpu);
  if (function->module->does_nothing()) return enqueue(config->stream, [] {});
  auto entry = reinterpret_cast<Entry>(function->module->symbol(("stand_in_entry_" + function->name).c_str()));
  if (!entry) return NOT_FOUND;
  auto grid = std::make_shared<const Grid>(Grid{gpu, config->grid, config->block, entry, {entry(nullptr, arguments), free}});
  // The last kernel's stores to peers may still be on their way, in a graph or if this one starts early.
  if (captured(config->stream).graph) return captured(config->stream).add({[grid] { grid->run(); }, grid, nullptr, nullptr}), 0;
  bool starts_early = config->attributes && *config->first_attribute == STARTS_EARLY;
  enqueue(config->stream, [=] { starts_early ? void() : complete_stores(gpu), grid->run(); });
  static const bool blocks = !strcmp(getenv("CUDA_LAUNCH_BLOCKING") ?: "", "1");
  return blocks ? synchronize(config->stream) : void(), 0;
}
int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz, unsigned, Stream* stream, void** arguments, void**) {
  LaunchConfig config{{x, y, z}, {tx, ty, tz}, 0, stream, nullptr, 0};
  return cuLaunchKernelEx(&config, function, arguments, nullptr);
}
}
