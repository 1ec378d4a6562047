// The stand-in's GPU memory, which is host memory. A handle is a descriptor of a memfd, which holds a header, the bytes, and their stamps.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>

#include "driver.h"

constexpr size_t CAPACITY = size_t(4) << 30, HEADER_BYTES = 1 << 16;
constexpr uint64_t MAGIC = 0x6e692d646e617473;
enum { READ_WRITE = 3 };

struct Header {
  uint64_t magic;
  size_t bytes;
  int gpu;
  bool is_shareable, is_rdma_capable;
  // The rest is of a multicast object, which has devices. The sets have a bit for each GPU.
  int devices;
  std::atomic<unsigned> added, bound;
  char paths[MOST_GPUS][64];
};

struct Location {
  int kind, ordinal;
};
struct Properties {
  int kind, handle_types;
  Location location;
  void* for_windows;
  bool is_compressed, is_rdma_capable;
};
struct MulticastProperties {
  unsigned devices;
  size_t bytes, handle_types;
};
struct IpcHandle {
  uint64_t process, file, bytes, gpu, is_uncached, unused[3] = {};
};
struct Grant {
  Location location;
  int flags;
};

// A bit for each GPU that a GPU's pool has been opened to.
static std::atomic<unsigned> pool_users[MOST_GPUS];

bool Mapping::is_open_to(int user) const {
  return kind == Virtual || kind == Multicast || kind == Opened ? users >> user & 1 : kind == Host || user == gpu || (kind == Plain && has_enabled_access(user, gpu)) ||
         (kind == Pool && pool_users[gpu] >> user & 1);
}

static std::mutex mutex;
// Mappings are never freed, since a kernel may be looking at one.
static auto& mappings = *new std::map<char*, Mapping*>;

// What the process holds of virtual memory.
static std::atomic<int> handles, reservations, bindings[MOST_GPUS];

static struct LeakCheck {
  ~LeakCheck() {
    auto held = [] { return handles + reservations + std::accumulate(bindings, bindings + MOST_GPUS, 0); };
    // What a graph has kept is dropped on another thread.
    for (int turn = 0; !machine().allows_leaks && held(); ++turn, usleep(1000))
      if (turn == 5000) breach("leaks", "the process ends with %d handles, %d ranges of addresses and %d bindings", +handles, +reservations, held() - handles - reservations);
  }
} leak_check;

static Mapping* find(char* address) {
  std::lock_guard lock(mutex);
  auto next = mappings.upper_bound(address);
  return next != mappings.begin() && (--next, address < next->first + next->second->bytes) ? next->second : nullptr;
}

Mapping* mapping_at(void* address) { return find(static_cast<char*>(address)); }

static int note(Mapping mapping) {
  static uint64_t noted;
  std::lock_guard lock(mutex);
  mapping.id = ++noted;
  auto [place, is_new] = mappings.emplace(mapping.start, new Mapping(mapping));
  if (is_new && mapping.kind != Mapping::Host) list_for_kernels(mapping.start, mapping.bytes, place->second);
  return is_new ? 0 : INVALID_VALUE;
}

static size_t stamps_bytes(size_t bytes) { return sizeof(Stamps) + bytes * sizeof(uint64_t); }

static Mapping* forget(char* start) {
  std::lock_guard lock(mutex);
  auto found = mappings.extract(start);
  if (!found) return nullptr;
  Mapping* mapping = found.mapped();
  if (mapping->kind != Mapping::Host) list_for_kernels(start, mapping->bytes, nullptr);
  // A GPU's next fence may still write to the start of the stamps.
  if (mapping->stamps) mmap(mapping->stamps, stamps_bytes(mapping->bytes), PROT_READ | PROT_WRITE, UNUSED | MAP_FIXED, -1, 0);
  if (mapping->file >= 0) close(mapping->file);
  return mapping;
}

template <class T = char>
static T* view(int file, size_t offset, size_t bytes) {
  return static_cast<T*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, file < 0 ? UNUSED : MAP_SHARED, file, file < 0 ? 0 : offset));
}
static size_t in_granules(size_t bytes) { return (bytes + GRANULE - 1) / GRANULE * GRANULE; }
static Stamps* stamps_in(int file, size_t bytes) { return machine().gpus > 1 ? view<Stamps>(file, HEADER_BYTES + in_granules(bytes), stamps_bytes(bytes)) : nullptr; }
static std::shared_ptr<Header> header(int file) { return {view<Header>(file, 0, HEADER_BYTES), [](Header* header) { munmap(header, HEADER_BYTES); }}; }
static int duplicate(int file) { return fcntl(file, F_DUPFD_CLOEXEC, 0); }
static bool is_in_granules(const char* start, size_t bytes) { return bytes && (uintptr_t(start) | bytes) % GRANULE == 0; }

static int give_handle(uint64_t* handle, int file) { return ++handles, give(handle, file); }

static int create(uint64_t* handle, size_t bytes, int gpu, bool is_shareable, bool is_rdma_capable, int devices) {
  if (!machine().has_virtual_memory) return NOT_SUPPORTED;
  if (!is_in_granules(nullptr, bytes)) breach("virtual memory", "%zu bytes are no whole granules", bytes);
  int file = bytes > CAPACITY ? -1 : memfd_create("gpu", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, HEADER_BYTES + bytes + stamps_bytes(bytes))) return OUT_OF_MEMORY;
  return new (header(file).get()) Header{MAGIC, bytes, gpu, is_shareable, is_rdma_capable, devices, {}, {}, {}}, give_handle(handle, file);
}

// Whole granules, so that each has one mapping.
static char* reserve(size_t bytes, int protection) {
  char* room = static_cast<char*>(mmap(nullptr, in_granules(bytes) + GRANULE, protection, UNUSED, -1, 0));
  return room == MAP_FAILED ? nullptr : room + -uintptr_t(room) % GRANULE;
}

// Those of a GPU's memory that this process has mapped.
static size_t used_bytes(int gpu) {
  std::lock_guard lock(mutex);
  auto add = [&](size_t sum, auto& entry) { return sum + (entry.second->gpu == gpu && entry.second->kind < Mapping::Multicast ? entry.second->bytes : 0); };
  return std::accumulate(mappings.begin(), mappings.end(), size_t(0), add);
}

// Maps plain memory from its file.
static int place(Mapping mapping) {
  mapping.stamps = stamps_in(mapping.file, mapping.bytes);
  return note(mapping) || mmap(mapping.start, mapping.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, mapping.file, HEADER_BYTES) != mapping.start;
}

static int allocate(char** start, size_t bytes, Mapping::Kind kind, int gpu) {
  size_t total = bytes;
  for (auto& [_, mapping] : (std::lock_guard{mutex}, std::map(mappings))) total += mapping->kind == Mapping::Plain || (mapping->file < 0 && mapping->kind != Mapping::Host) ? mapping->bytes : 0;
  if ((kind != Mapping::Host && total > size_t(machine().mib) << 20) || !(*start = reserve(bytes, PROT_READ | PROT_WRITE))) return OUT_OF_MEMORY;
  if (kind != Mapping::Plain) return note({kind, *start, bytes, gpu});
  int file = memfd_create("gpu", MFD_CLOEXEC);
  return file < 0 || ftruncate(file, HEADER_BYTES + in_granules(bytes) + stamps_bytes(bytes)) ? OUT_OF_MEMORY : place({kind, *start, bytes, gpu, file});
}

static int release(char* start) {
  Mapping* mapping = forget(start);
  return mapping ? munmap(start, mapping->bytes) : INVALID_VALUE;
}

// That of a call which spoils captures, and with `waits` lets the running kernels end first.
static int gpu_for(const char* call, bool waits = false) {
  check_beside_captures(call);
  if (waits) hold_up_for_kernels(call);
  return current_gpu(call);
}

static int fill(const char* call, char* start, Stream* stream, std::function<void()> work) {
  if (Mapping* mapping = find(start); mapping && !mapping->is_open_to(gpu_of(stream)))
    breach("access", "%s on GPU %d fills %p of GPU %d, which is not open to it", call, gpu_of(stream), start, mapping->gpu);
  return enqueue(stream, work);
}

// A switch that is bad leaves a member out.
int stand_in::members_of(const char* instruction, unsigned long long address, unsigned long long* members) {
  Mapping* mapping = find(reinterpret_cast<char*>(address));
  if (!mapping || mapping->members.empty()) breach("multicast", "%s has no multicast address", instruction);
  check_alias_fence(instruction);
  for (char* member : mapping->members) *members++ = uintptr_t(member) + (address - uintptr_t(mapping->start));
  return mapping->members.size() - (!machine().bad_switch.empty() && strstr(instruction, machine().bad_switch.c_str()));
}

struct Copy3d {
  struct {
    size_t corner[4], kind;
    char *on_host, *address, *unused[2];
    size_t pitch, rows;
  } from, to;
  size_t width, rows, planes;
};

extern "C" {

int cuMemGetInfo_v2(size_t* free, size_t* total) { return give(total, size_t(machine().mib) << 20), give(free, *total - used_bytes(current_gpu(__func__))); }
int cuMemGetAllocationGranularity(size_t* bytes) { return machine().has_virtual_memory ? give(bytes, GRANULE) : NOT_SUPPORTED; }
int cuMemCreate(uint64_t* handle, size_t bytes, const Properties* wanted) {
  int gpu = machine().visible.at(wanted->location.ordinal);
  if (used_bytes(gpu) + bytes > size_t(machine().mib) << 20) return OUT_OF_MEMORY;
  return create(handle, bytes, gpu, wanted->handle_types & 1, wanted->is_rdma_capable, 0);
}
int cuMemRelease(uint64_t handle) { return --handles, close(handle); }
int cuMemExportToShareableHandle(int* file, uint64_t handle) {
  if (!header(handle)->is_shareable) breach("virtual memory", "memory is exported that was not made for that");
  return give(file, duplicate(handle));
}
int cuMemImportFromShareableHandle(uint64_t* handle, size_t file) {
  uint64_t magic = 0;
  if (pread(file, &magic, sizeof magic, 0) < 0 || magic != MAGIC) return INVALID_VALUE;
  return machine().has_cgroups && machine().ordinal_of(header(file)->gpu) < 0 ? INVALID_DEVICE : give_handle(handle, duplicate(file));
}
int cuMemRetainAllocationHandle(uint64_t* handle, char* address) {
  Mapping* mapping = find(address);
  return mapping && mapping->kind == Mapping::Virtual ? give_handle(handle, duplicate(mapping->file)) : INVALID_VALUE;
}
int cuMemGetAllocationPropertiesFromHandle(Properties* found, uint64_t handle) {
  return give(found, Properties{1, header(handle)->is_shareable, {1, machine().ordinal_of(header(handle)->gpu)}, nullptr, false, header(handle)->is_rdma_capable});
}
int cuMemAddressReserve(char** start, size_t bytes) {
  return !machine().has_virtual_memory ? NOT_SUPPORTED : (*start = reserve(bytes, PROT_NONE)) ? (++reservations, 0) : OUT_OF_MEMORY;
}
int cuMemAddressFree(char* start, size_t bytes) {
  if (std::lock_guard lock(mutex); mappings.lower_bound(start) != mappings.lower_bound(start + bytes)) breach("leaks", "addresses are freed that still have a mapping");
  return --reservations, munmap(start, bytes);
}

int cuMemMap(char* start, size_t bytes, size_t offset, uint64_t handle) {
  auto memory = header(handle);
  if (!is_in_granules(start, bytes) || offset || bytes != memory->bytes) breach("virtual memory", "only whole memory is mapped, at a granule");
  Mapping mapping{memory->devices ? Mapping::Multicast : Mapping::Virtual, start, bytes, memory->gpu, duplicate(handle)};
  if (!memory->devices) {
    mapping.stamps = stamps_in(handle, bytes);
    return note(mapping) || mmap(start, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, HEADER_BYTES) != start;
  }
  if (__builtin_popcount(memory->bound) != memory->devices) breach("multicast", "an object is mapped before all its GPUs have bound memory");
  for (char* path : memory->paths)
    if (*path) mapping.members.push_back(view(open(path, O_RDWR | O_CLOEXEC), HEADER_BYTES, bytes));
  return note(mapping);
}
int cuMemSetAccess(char* start, size_t bytes, const Grant* grants, size_t count) {
  Mapping* mapping = find(start);
  if (!mapping || mapping->start != start || mapping->bytes != bytes) breach("virtual memory", "access is set for whole mappings only");
  for (; count--; ++grants) {
    int user = machine().visible.at(grants->location.ordinal);
    if (!machine().grants_access(user, mapping->gpu)) return INVALID_DEVICE;
    mapping->users |= (grants->flags == READ_WRITE) << user;
  }
  return mapping->kind == Mapping::Virtual && mprotect(start, bytes, PROT_READ | PROT_WRITE);
}
int cuMemUnmap(char* start, size_t bytes) {
  for (size_t at = 0; at < bytes;) {
    Mapping* mapping = forget(start + at);
    if (!mapping || (at += mapping->bytes) > bytes) breach("virtual memory", "only whole mappings are unmapped");
  }
  return mmap(start, bytes, PROT_NONE, UNUSED | MAP_FIXED, -1, 0) != start;
}

int cuMulticastGetGranularity(size_t* bytes) { return give(bytes, GRANULE); }
int cuMulticastCreate(uint64_t* handle, const MulticastProperties* wanted) {
  return create(handle, wanted->bytes, current_gpu(__func__), wanted->handle_types & 1, false, wanted->devices);
}
int cuMulticastAddDevice(uint64_t handle, int device) {
  unsigned bit = 1u << machine().visible.at(device);
  if (header(handle)->added.fetch_or(bit) & bit) breach("multicast", "a GPU is added twice");
  return 0;
}
int cuMulticastBindAddr(uint64_t handle, size_t offset, char* address, size_t bytes) {
  auto object = header(handle);
  Mapping* mapping = find(address);
  if (offset || !mapping || mapping->kind != Mapping::Virtual || mapping->start != address || mapping->bytes != bytes) return INVALID_VALUE;
  if (__builtin_popcount(object->added) != object->devices || !(object->added >> mapping->gpu & 1))
    breach("multicast", "only a member's memory is bound, once all GPUs have been added");
  if (object->is_shareable && !header(mapping->file)->is_shareable) breach("multicast", "a shareable object needs shareable memory");
  if (bindings[mapping->gpu] == machine().groups) return OUT_OF_MEMORY;
  sprintf(object->paths[mapping->gpu], "/proc/%d/fd/%d", getpid(), mapping->file);
  return ++bindings[mapping->gpu], object->bound |= 1u << mapping->gpu, 0;
}
int cuMulticastUnbind(uint64_t handle, int device) {
  int gpu = machine().visible.at(device);
  if (!(header(handle)->bound.fetch_and(~(1u << gpu)) >> gpu & 1)) breach("multicast", "a GPU is unbound that is not bound");
  return --bindings[gpu], 0;
}

int cuMemAlloc_v2(char** start, size_t bytes) { return allocate(start, bytes, Mapping::Plain, gpu_for(__func__)); }
int cuMemAllocAsync(char** start, size_t bytes, Stream* stream) {
  return captured(stream).note_allocation(), allocate(start, bytes + 1, Mapping::Pool, gpu_of(stream));
}
int cuMemAllocManaged(char** start, size_t bytes) { return allocate(start, bytes, Mapping::Host, gpu_for(__func__)); }
int cuMemHostAlloc(char** start, size_t bytes) { return allocate(start, bytes, Mapping::Host, gpu_for(__func__)); }
int cuMemFree_v2(char* start) { return gpu_for(__func__, true), release(start); }
int cuMemFreeHost(char* start) { return gpu_for(__func__, true), release(start); }
int cuMemFreeAsync(char* start, Stream* stream) { return enqueue(stream, [=] { release(start); }); }
int cuIpcGetMemHandle(IpcHandle* handle, char* start) {
  Mapping* mapping = find(start);
  return mapping && mapping->kind == Mapping::Plain ? give(handle, IpcHandle{uint64_t(getpid()), uint64_t(mapping->file), mapping->bytes, uint64_t(mapping->gpu), mapping->is_uncached}) : INVALID_VALUE;
}
int cuIpcOpenMemHandle_v2(char** start, IpcHandle handle) {
  int gpu = gpu_for(__func__), owner = handle.gpu;
  if (!machine().grants_access(gpu, owner) || (machine().has_cgroups && machine().ordinal_of(owner) < 0)) return NO_PEER_ACCESS;
  int file = open(("/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file)).c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0 || !(*start = reserve(handle.bytes, PROT_NONE))) return INVALID_VALUE;
  return ++handles, place({Mapping::Opened, *start, handle.bytes, owner, file, is_amd ? ~0u : 1u << gpu, nullptr, {}, 0, handle.is_uncached != 0});
}
int cuIpcCloseMemHandle(char* start) { return gpu_for(__func__, true), --handles, release(start); }
int cuMemHostRegister_v2(char* start, size_t bytes) { return note({Mapping::Host, start, bytes, gpu_for(__func__)}); }
int cuMemHostUnregister(char* start) { return gpu_for(__func__, true), !forget(start); }
int cuMemHostGetDevicePointer_v2(char** on_device, char* start) { return give(on_device, start); }

int cuMemGetAddressRange_v2(char** start, size_t* bytes, char* address) {
  Mapping* mapping = find(address);
  return mapping ? give(start, mapping->start), give(bytes, mapping->bytes) : NOT_FOUND;
}
int cuPointerGetAttributes(unsigned count, const int* which, uint64_t** values, char* address) {
  enum { TYPE = 2, DEVICE_POINTER = 3, ID = 7, ORDINAL = 9, IS_PLAIN = 10, START = 11, SIZE = 12, POOL = 17 };
  int gpu = current_gpu(__func__);
  std::map<int, uint64_t> known;
  if (Mapping* found = find(address))
    known = {{TYPE, 2}, {DEVICE_POINTER, found->is_open_to(gpu) ? uintptr_t(address) : 0}, {ORDINAL, machine().ordinal_of(found->gpu)},
             {ID, found->id}, {IS_PLAIN, found->kind == Mapping::Plain}, {START, uintptr_t(found->start)}, {SIZE, found->bytes},
             {POOL, found->kind == Mapping::Pool ? found->gpu + 1 : 0}};
  for (unsigned at = 0; at < count; ++at) *values[at] = known[which[at]];
  return 0;
}
int cuMemGetAccess(uint64_t* flags, const Location* user, char* address) {
  Mapping* mapping = find(address);
  return mapping && mapping->kind == Mapping::Virtual ? give(flags, READ_WRITE * mapping->is_open_to(machine().visible.at(user->ordinal))) : INVALID_VALUE;
}
// A pool is one more than its GPU.
int cuMemPoolGetAccess(int* flags, intptr_t pool, const Location* user) {
  return check_beside_captures(__func__), give(flags, READ_WRITE * Mapping{Mapping::Pool, nullptr, 0, int(pool - 1)}.is_open_to(machine().visible.at(user->ordinal)));
}
int cuDeviceGetMemPool(intptr_t* pool, int device) { return give(pool, machine().visible.at(device) + 1); }
int cuMemPoolSetAccess(intptr_t pool, const Grant* grants, size_t count) {
  for (check_beside_captures(__func__); count--; ++grants) {
    int user = machine().visible.at(grants->location.ordinal);
    if (!machine().grants_access(user, pool - 1)) return INVALID_DEVICE;
    pool_users[pool - 1] |= 1u << user;
  }
  return 0;
}

// A copy with pageable memory is over when it returns.
int cuMemcpyAsync(char* to, char* from, size_t bytes, Stream* stream) {
  Mapping *written = find(to), *read = find(from);
  bool is_staged = written && read && !written->is_open_to(read->gpu) && !read->is_open_to(written->gpu);
  enqueue(stream, [=] {
    if (is_staged) counts.staged[read->gpu][written->gpu] += bytes;
    memmove(to, from, bytes);
  });
  return written && read ? 0 : captured(stream).graph ? CAPTURE_UNSUPPORTED : (synchronize(stream), 0);
}
int cuMemcpy3DAsync_v2(const Copy3d* copy, Stream* stream) {
  if (copy->planes != 1 || copy->width > std::min(copy->to.pitch, copy->from.pitch)) return INVALID_VALUE;
  enqueue(stream, [copy = *copy] {
    for (size_t row = 0; row < copy.rows; ++row) memmove(copy.to.address + row * copy.to.pitch, copy.from.address + row * copy.from.pitch, copy.width);
  });
  return cuMemcpyAsync(copy->to.address, copy->from.address, 0, stream);
}
int cuMemcpyHtoDAsync_v2(char* to, char* from, size_t bytes, Stream* stream) { return cuMemcpyAsync(to, from, bytes, stream); }
int cuMemcpyDtoHAsync_v2(char* to, char* from, size_t bytes, Stream* stream) { return cuMemcpyAsync(to, from, bytes, stream); }
int cuMemcpyDtoDAsync_v2(char* to, char* from, size_t bytes, Stream* stream) { return cuMemcpyAsync(to, from, bytes, stream); }
int cuMemsetD8Async(char* start, unsigned char byte, size_t bytes, Stream* stream) { return fill(__func__, start, stream, [=] { memset(start, byte, bytes); }); }
int cuMemsetD2D32Async(char* start, size_t stride, unsigned word, size_t, size_t count, Stream* stream) {
  return fill(__func__, start, stream, [=] { for (size_t at = 0; at < count; ++at) memcpy(start + at * stride, &word, 4); });
}
}
