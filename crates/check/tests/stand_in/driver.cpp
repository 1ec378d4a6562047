// Stands in for the CUDA driver: devices, streams, events and launches. memory.cpp and graph.cpp have the rest.
//
// It has one sm_80 GPU under MPS. With STAND_IN_GPUS it has that many of sm_90, which offer multicast.
// With STAND_IN_JITTER, streams and captures dawdle at random, so that a missing wait shows.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <fstream>
#include <string>
#include <thread>

#include "driver.h"

using Clock = std::chrono::steady_clock;

static thread_local std::vector<uintptr_t> contexts{0};
int current_device() { return contexts.back() - 1; }

// A point in a stream's work.
struct Mark {
  std::atomic<bool> is_passed{false};
  Clock::time_point time;

  void await() const {
    for (int turn = 0; !is_passed; ++turn) turn < 100 ? std::this_thread::yield() : void(usleep(100));
  }
};

void dawdle() {
  static const bool is_wanted = getenv("STAND_IN_JITTER");
  if (is_wanted && random() % 16 == 0) usleep(random() % 400);
}

static std::mutex streams_mutex;
static auto& streams = *new std::vector<Stream*>;

struct Stream {
  Stream() { std::lock_guard{streams_mutex}, streams.push_back(this); }

  uintptr_t context = contexts.back();
  Captured captured;
  std::mutex mutex;
  std::deque<std::function<void()>> work;
  std::atomic<bool> is_busy{false};

  // Streams are never freed, and have a thread only while they have work.
  void add(std::function<void()> next) {
    std::lock_guard lock(mutex);
    work.push_back(std::move(next));
    if (!is_busy.exchange(true)) std::thread([this] { while (auto next = take()) dawdle(), next(); }).detach();
  }
  std::function<void()> take() {
    std::lock_guard lock(mutex);
    if (work.empty()) return is_busy = false, nullptr;
    auto next = std::move(work.front());
    return work.pop_front(), next;
  }
  std::shared_ptr<Mark> mark() {
    auto mark = std::make_shared<Mark>();
    add([mark] { mark->time = Clock::now(), mark->is_passed = true; });
    return mark;
  }
};

// The default streams are one for each thread and GPU.
static Stream& of(Stream* stream) {
  static thread_local Stream* defaults[MOST_GPUS];
  if (uintptr_t(stream) > 2) return *stream;
  Stream*& own = defaults[current_device()];
  return *(own = own ? own : new Stream);
}

Captured& captured(Stream* stream) { return of(stream).captured; }

int enqueue(Stream* stream, std::function<void()> work) {
  return captured(stream).graph ? captured(stream).add(std::move(work)) : of(stream).add(std::move(work)), 0;
}

struct Event {
  Captured captured;
  std::shared_ptr<Mark> mark;
  std::shared_ptr<Mark> get() { return std::atomic_load(&mark); }
};

struct Index {
  unsigned x, y, z;
};

// The kernels of one that is PTX do nothing.
struct Module {
  std::string folder;
  std::once_flag once;
  void* library;

  void* symbol(const char* name) {
    std::call_once(once, [&] {
      std::string path = folder + "/module.so";
      if (access(path.c_str(), R_OK) && system(("python3 -I '" SOURCES "/compile.py' '" + folder + "'").c_str())) abort();
      // Each load has variables of its own.
      std::string copy = "/proc/self/fd/" + std::to_string(memfd_create("module", MFD_CLOEXEC));
      std::ofstream(copy) << std::ifstream(path).rdbuf();
      Dl_info self;
      dladdr(reinterpret_cast<void*>(current_device), &self), dlopen(self.dli_fname, RTLD_NOW | RTLD_GLOBAL);
      if (!(library = dlopen(copy.c_str(), RTLD_NOW))) fprintf(stderr, "stand-in: %s\n", dlerror()), abort();
    });
    return dlsym(library, name);
  }
};

struct Function {
  Module* module;
  std::string name;
};

struct LaunchConfig {
  Index grid, block;
  unsigned shared_bytes;
  Stream* stream;
};

static int gpus() { return getenv("STAND_IN_GPUS") ? atoi(getenv("STAND_IN_GPUS")) : 1; }

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuGetErrorString(int, const char** text) { return give(text, "the stand-in refused"); }
int cuGetErrorName(int code, const char** text) { return cuGetErrorString(code, text); }
int cuDeviceGetCount(int* count) { return give(count, gpus()); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "stand-in"), 0; }
int cuDeviceGetUuid_v2(char* uuid, int device) { return memset(uuid, device + 1, 16), 0; }
int cuDeviceCanAccessPeer(int* can, int, int) { return give(can, 1); }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, POOLS = 115, MULTICAST = 132, MPS = 133 };
  if (attribute == MAJOR) return give(value, gpus() > 1 ? 9 : 8);
  if (attribute == MULTICAST) return give(value, gpus() > 1);
  return give(value, attribute == MULTIPROCESSORS ? 8 : attribute == POOLS || attribute == MPS);
}

int cuDevicePrimaryCtxRetain(uintptr_t* context, int device) { return give(context, device + 1); }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxGetDevice(int* device) { return give(device, current_device()); }
int cuCtxGetId(uintptr_t context, uint64_t* id) { return give(id, context); }
int cuCtxGetCurrent(uintptr_t* context) { return give(context, contexts.back()); }
int cuCtxSetCurrent(uintptr_t context) { return give(&contexts.back(), context); }
int cuCtxPushCurrent_v2(uintptr_t context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(uintptr_t* context) { return give(context, contexts.back()), contexts.pop_back(), 0; }
int cuCtxSynchronize() {
  std::unique_lock lock(streams_mutex);
  std::vector<Stream*> all = streams;
  lock.unlock();
  for (Stream* stream : all) stream->mark()->await();
  return 0;
}
int cuCtxEnablePeerAccess(uintptr_t, unsigned) { return 0; }

int cuStreamCreate(Stream** stream, unsigned) { return contexts.back() ? give(stream, new Stream) : INVALID_CONTEXT; }
int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
int cuStreamDestroy_v2(Stream*) { return 0; }
int cuStreamQuery(Stream* stream) { return captured(stream).graph ? CAPTURE_UNSUPPORTED : of(stream).is_busy ? NOT_READY : 0; }
int cuStreamSynchronize(Stream* stream) { return captured(stream).graph ? CAPTURE_UNSUPPORTED : (of(stream).mark()->await(), 0); }
int cuStreamGetDevice(Stream* stream, int* device) { return give(device, of(stream).context - 1); }
int cuStreamGetCtx(Stream* stream, uintptr_t* context) { return give(context, of(stream).context); }
int cuStreamGetId(Stream* stream, uint64_t* id) { return give(id, uintptr_t(&of(stream))); }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  if (event->captured.graph || (captured(stream).graph && event->get())) return captured(stream).follow(event->captured);
  return enqueue(stream, [mark = event->get()] { if (mark) mark->await(); });
}

int cuEventCreate(Event** event, unsigned) { return give(event, new Event); }
int cuEventDestroy_v2(Event* event) { return delete event, 0; }
int cuEventRecord(Event* event, Stream* stream) {
  // A capture is not safe for two threads at once, so the real driver may crash here.
  if (event->captured.is_open_elsewhere() && event->captured.graph != captured(stream).graph) return CAPTURE_ISOLATION;
  if (event->captured.graph || captured(stream).graph) event->captured = captured(stream);
  return std::atomic_store(&event->mark, captured(stream).graph ? nullptr : of(stream).mark()), 0;
}
int cuEventQuery(Event* event) { return event->captured.graph ? CAPTURED_EVENT : event->get() && !event->get()->is_passed ? NOT_READY : 0; }
int cuEventElapsedTime_v2(float* time, Event* start, Event* end) {
  return cuEventQuery(end) ?: give(time, std::chrono::duration<float, std::milli>(end->get()->time - start->get()->time).count());
}

int cuModuleLoadData(Module** module, const char* image) { return give(module, new Module{*image == '/' ? image : "", {}, {}}); }
int cuModuleGetFunction(Function** function, Module* module, const char* name) { return give(function, new Function{module, name}); }
int cuModuleGetGlobal_v2(void** address, size_t* bytes, Module* module, const char* name) {
  Dl_info info;
  ElfW(Sym)* symbol;
  if (!(*address = module->symbol(name))) return NOT_FOUND;
  return dladdr1(*address, &info, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT), give(bytes, symbol->st_size);
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int threads, size_t) { return give(blocks, std::min(4, 1024 / threads)); }

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void**) {
  if (!contexts.back()) return INVALID_CONTEXT;
  if (function->module->folder.empty()) return 0;
  std::function<void()> launch;
  auto bind = reinterpret_cast<void (*)(std::function<void()>&, Index, Index, void**)>(function->module->symbol(("stand_in_bind_" + function->name).c_str()));
  if (!bind) return NOT_FOUND;
  bind(launch, config->grid, config->block, arguments);
  return enqueue(config->stream, launch);
}
int cuLaunchKernel(Function* function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz, unsigned, Stream* stream, void** arguments, void**) {
  LaunchConfig config{{x, y, z}, {tx, ty, tz}, 0, stream};
  return cuLaunchKernelEx(&config, function, arguments, nullptr);
}

int cuStreamWriteValue32_v2() { return NOT_SUPPORTED; }
int cuStreamWaitValue32_v2() { return NOT_SUPPORTED; }
}
