// What a compiled kernel asks of the driver. threads.cpp and access.cpp answer.
#pragma once

struct Index {
  unsigned x, y, z;

  unsigned count() const { return x * y * z; }
  Index at(unsigned number) const { return {number % x, number / x % y, number / x / y}; }
};

// Runs one thread of a kernel. Without a `copy` of the arguments, it only makes one, which `free` takes.
using Entry = void* (*)(void* copy, void** arguments);

namespace stand_in {

struct Position {
  Index thread, block, threads, blocks;
};
extern __thread Position position;

// Lets the block's other threads run.
void poll();

// Holds a thread until none of its warp is polling, as in an AMD GPU's waves.
void reconverge();

// What all threads of a barrier have brought: how many values are not zero, and for a warp the values.
struct Met {
  unsigned not_zero;
  unsigned long long values[64];
};
const Met& meet(bool is_warp, unsigned long long own = 0);

// An ordered access is a volatile one, or one of system scope.
enum class Access { Load, Store, OrderedLoad, OrderedStore, GpuAtomic, SystemAtomic };
// Applies the rules. Returns false if the link lies, which only an access that `may_be_lost` survives.
bool check(const volatile void* address, unsigned long bytes, Access access, bool may_be_lost = false);
// Makes an ordered store of up to 8 bytes, which arrives late if it leaves the GPU.
void store(volatile void* address, unsigned long bytes, unsigned long long value);
void system_fence(bool releases, bool acquires);
void alias_fence();

// The addresses that a multicast instruction reads.
int members_of(const char* instruction, unsigned long long address, unsigned long long* members);

}  // namespace stand_in
