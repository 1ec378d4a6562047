// The rules for a kernel's every load, store and atomic on a machine of several GPUs.
//
// An ordered store to a peer or the host arrives late, in parts of 8 bytes and in any order. A plain one takes effect at once. But it
// stamps its bytes with its GPU and the time, so that a load on another GPU can be asked what makes sure that it sees them: the
// writer's system fence, and then the reader's.
#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <map>
#include <random>
#include <set>

#include "driver.h"

constexpr int GPU_BITS = 4;
static_assert(MOST_GPUS <= 1 << GPU_BITS);
// A block that loads one word of a peer so often in a row is polling it.
constexpr unsigned POLLS = 20000;

static Mapping** const table = static_cast<Mapping**>(mmap(nullptr, (1ull << 48) / GRANULE * sizeof(Mapping*), PROT_READ | PROT_WRITE, UNUSED, -1, 0));

void list_for_kernels(char* start, size_t bytes, Mapping* mapping) {
  for (size_t at = 0; at < bytes; at += GRANULE) table[uintptr_t(start + at) / GRANULE] = mapping;
}

// For each GPU, the memory of peers that it has stored to since its last fence.
static std::mutex unfenced_mutex;
static auto* const unfenced = new std::set<Stamps*>[MOST_GPUS];

static __thread struct {
  int gpu;
  // The clock is read once for each turn of all threads, so a stamp may be a little early, and a rule lenient.
  uint64_t now, acquired;
  const volatile void* last_loaded;
  unsigned loads;
  bool has_alias_fence;
} block;

// The ordered stores that have left a GPU and not arrived, by their address.
struct InFlight {
  struct Store {
    size_t bytes;
    unsigned long long value;
  };
  using Stores = std::map<volatile void*, Store>;
  std::mutex mutex;
  Stores stores;
  std::atomic<bool> has_any{false};
  std::minstd_rand dice;

  static void write(volatile void* to, Store store) {
    if (store.bytes == 8) *static_cast<volatile uint64_t*>(to) = store.value;
    else if (store.bytes == 4) *static_cast<volatile uint32_t*>(to) = store.value;
    else memcpy(const_cast<void*>(to), &store.value, store.bytes);
  }
  // Lets those arrive that `picks()` chooses.
  template <class Picks>
  void deliver(Picks picks, volatile void* from = nullptr, volatile void* to = reinterpret_cast<void*>(~0ul)) {
    if (!has_any) return;
    std::lock_guard lock(mutex);
    for (auto next = stores.lower_bound(from); next != stores.end() && next->first < to;)
      next = picks() ? (write(next->first, next->second), stores.erase(next)) : std::next(next);
    has_any = !stores.empty();
  }
  void deliver_all() { deliver([] { return true; }); }
  // A GPU's accesses to one place keep their order.
  void deliver_near(const volatile void* address, size_t bytes) {
    char* start = static_cast<char*>(const_cast<void*>(address));
    deliver([] { return true; }, start - uintptr_t(start) % 8, start + bytes);
  }
};
static InFlight* const in_flight = new InFlight[MOST_GPUS];

static uint64_t time_now() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
void begin_block(int gpu) { block = {gpu, 0, time_now(), nullptr, 0, false}; }
void end_block() { in_flight[block.gpu].deliver_all(); }
void pass_time() {
  block.now = machine().gpus > 1 ? time_now() : 0;
  in_flight[block.gpu].deliver([] { return in_flight[block.gpu].dice() % 2; });
}

void stand_in::store(volatile void* address, unsigned long bytes, unsigned long long value) {
  Mapping* mapping = table[uintptr_t(address) / GRANULE];
  if (machine().gpus == 1 || (mapping && mapping->gpu == block.gpu)) return InFlight::write(address, {bytes, value});
  InFlight& own = in_flight[block.gpu];
  own.deliver_near(address, bytes);
  std::lock_guard lock(own.mutex);
  own.stores[address] = {bytes, value}, own.has_any = true;
}

void complete_stores(int gpu) {
  in_flight[gpu].deliver_all();
  std::lock_guard lock(unfenced_mutex);
  for (Stamps* stamps : unfenced[gpu]) stamps->fenced[gpu] = time_now();
  unfenced[gpu].clear();
}

void stand_in::system_fence(bool releases, bool acquires) {
  ++counts.fences[block.gpu];
  if (releases) complete_stores(block.gpu);
  block.now = time_now();
  if (acquires) block.acquired = block.now, block.has_alias_fence = false;
}

void stand_in::alias_fence() { block.has_alias_fence = true; }
void check_alias_fence(const char* instruction) {
  if (!block.has_alias_fence) breach("multicast", "%s has no alias fence since its block's last acquire", instruction);
}

static void stamp(Mapping& mapping, size_t offset, size_t bytes) {
  Stamps& stamps = *mapping.stamps;
  if (block.gpu != mapping.gpu) std::lock_guard{unfenced_mutex}, unfenced[block.gpu].insert(&stamps);
  std::fill_n(stamps.of_bytes + offset, bytes, block.now << GPU_BITS | block.gpu);
}

static void check_is_visible(const Mapping& mapping, size_t offset, size_t bytes) {
  for (size_t at = offset; at < offset + bytes; ++at) {
    uint64_t stamp = mapping.stamps->of_bytes[at], time = stamp >> GPU_BITS;
    int writer = stamp % (1 << GPU_BITS);
    if (!stamp || writer == block.gpu) continue;
    if (machine().links[writer][block.gpu] == Link::Stale) mapping.start[at] = 0;
    if (writer != mapping.gpu && time > mapping.stamps->fenced[writer])
      breach("release", "GPU %d loads %p, which GPU %d has stored to with no system fence since", block.gpu, mapping.start + at, writer);
    if (time > block.acquired)
      breach("acquire", "a block on GPU %d loads %p of GPU %d, and has not acquired at system scope since GPU %d stored there", block.gpu, mapping.start + at, mapping.gpu, writer);
  }
}

bool stand_in::check(const volatile void* address, unsigned long bytes, Access access, bool may_be_lost) {
  Mapping* mapping = table[uintptr_t(address) / GRANULE];
  if (!mapping) return true;
  size_t offset = uintptr_t(address) - uintptr_t(mapping->start);
  void* shown = mapping->start + offset;
  if (offset + bytes > mapping->bytes) breach("access", "a kernel uses %p, beyond the end of its allocation", shown);
  if (!mapping->is_open_to(block.gpu)) breach("access", "a kernel on GPU %d uses %p of GPU %d, which is not open to it", block.gpu, shown, mapping->gpu);
  if (Link link = machine().links[block.gpu][mapping->gpu]; link != Link::Own) {
    if (link == Link::Lying && may_be_lost) return false;
    if (link == Link::Lying) breach("lying link", "a kernel on GPU %d trusts its link to GPU %d", block.gpu, mapping->gpu);
    if (access == Access::GpuAtomic || (access == Access::SystemAtomic && link != Link::NvLink))
      breach("atomics", "an atomic of GPU %d on GPU %d needs system scope, and a link with native atomics", block.gpu, mapping->gpu);
    in_flight[block.gpu].deliver_near(address, bytes);
    bool loads = access == Access::Load || access == Access::OrderedLoad;
    if (is_amd && !mapping->is_uncached && (!loads || !mapping->stamps || mapping->stamps->of_bytes[offset]))
      breach("coherence", "a kernel on GPU %d shares %p of GPU %d, which is not uncached", block.gpu, shown, mapping->gpu);
    (loads ? counts.loaded : counts.stored)[block.gpu][mapping->gpu] += bytes;
    if (access == Access::OrderedLoad) {
      block.loads = address == block.last_loaded ? block.loads + 1 : 0, block.last_loaded = address;
      if (block.loads > POLLS) breach("polling", "a kernel on GPU %d polls %p of GPU %d", block.gpu, shown, mapping->gpu);
    }
  }
  if (!mapping->stamps) return true;
  if (access == Access::Store) stamp(*mapping, offset, bytes);
  if (access == Access::Load) check_is_visible(*mapping, offset, bytes);
  return true;
}

Counts counts;

// For tests: what has crossed from one GPU to another so far. They are those that `Counts` lists, in its order.
extern "C" void stand_in_counts(int gpu, int peer, uint64_t (&all)[4]) {
  all[0] = counts.loaded[gpu][peer], all[1] = counts.stored[gpu][peer], all[2] = counts.staged[gpu][peer], all[3] = counts.fences[gpu];
}

// Kernels are compiled as for ThreadSanitizer, which calls these.
using stand_in::Access;
#define HOOK(NAME, ACCESS, BYTES) extern "C" void __tsan_##NAME##BYTES(void* address) { stand_in::check(address, BYTES, Access::ACCESS); }
#define HOOKS(NAME, ACCESS) HOOK(NAME, ACCESS, 1) HOOK(NAME, ACCESS, 2) HOOK(NAME, ACCESS, 4) HOOK(NAME, ACCESS, 8) HOOK(NAME, ACCESS, 16)
HOOKS(read, Load)
HOOKS(write, Store)
HOOKS(volatile_read, OrderedLoad)
HOOKS(volatile_write, OrderedStore)
extern "C" void __tsan_read_range(void* address, size_t bytes) { stand_in::check(address, bytes, Access::Load); }
extern "C" void __tsan_write_range(void* address, size_t bytes) { stand_in::check(address, bytes, Access::Store); }
extern "C" void __tsan_init() {}
