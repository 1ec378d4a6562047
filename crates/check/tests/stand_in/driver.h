// What the parts of the stand-in's driver share.
#pragma once
#include <link.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "kernel.h"
#include "machine.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NO_PEER_ACCESS = 217 };
enum { NOT_FOUND = 500, NOT_READY = 600, ALREADY_ENABLED = 704, NOT_SUPPORTED = 801 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_UNJOINED = 904, CAPTURE_ISOLATION = 905, CAPTURED_EVENT = 907 };

// Sets an output that may be absent, and succeeds.
template <class T, class U>
int give(T* output, U value) {
  if (output) *output = value;
  return 0;
}

// Contexts: driver.cpp. Each GPU has its primary one, and may have a second.

// Whether HIP has been started. The GPUs then have waves of 64 in lockstep, and only their uncached memory is coherent between them.
extern bool is_amd;

void enter_gpu(int gpu);
// That of the current context, which the named call needs.
int current_gpu(const char* call);
bool has_enabled_access(int gpu, int peer);
// Waits as a call does that lets the context's running kernels end first.
void wait_for_kernels(const char* call, int gpu);
// The same for a call that frees or loads. If the machine `holds_up`, the context takes no work meanwhile.
void hold_up_for_kernels(const char* call);
void wait_while_held_up();
bool is_in_second_context();

// Streams: streams.cpp.

// A point in a stream's work.
struct Mark {
  std::atomic<bool> is_passed{false};
  std::chrono::steady_clock::time_point time;

  void pass(int gpu);
  // Returns whether it has been passed.
  bool await(std::chrono::seconds limit = std::chrono::hours(1)) const;
};

struct Graph;
struct Grid;
struct Event;
struct Stream;

// A graph's node does one of these, or nothing.
struct Work {
  std::function<void()> run;
  std::shared_ptr<const Grid> grid;
  // What these events stand for is settled when the graph is launched.
  Event *waits_for, *records;
};

// Where a stream or an event stands in a capture: after these nodes.
struct Captured {
  std::shared_ptr<Graph> graph;
  std::vector<struct Node*> tips;

  void add(Work work);
  // Makes a stream follow an event.
  int follow(const Captured& event);
  // Such a graph's edges cannot be removed.
  void note_allocation();
  // Whether another thread has yet to end its capture.
  bool is_open_elsewhere() const;
};

struct Event {
  int gpu;
  Captured captured;
  std::shared_ptr<Mark> mark;

  std::shared_ptr<Mark> get() { return std::atomic_load(&mark); }
  std::shared_ptr<Mark> renew();
};

Captured& captured(Stream* stream);
int gpu_of(Stream* stream);
// Work that `is_wait` holds up its hardware queue until it is over, and other work only until it starts.
int enqueue(Stream* stream, std::function<void()> work, bool is_wait = false);
// A mark for each of a GPU's streams, in the second context if that is current.
std::vector<std::shared_ptr<Mark>> mark_streams(int gpu);
void synchronize(Stream* stream);
void dawdle();

// Captures: graph.cpp.

// The named call spoils a capture, unless the modes allow it.
void check_beside_captures(const char* call);

// Kernels: threads.cpp.

struct Grid {
  int gpu;
  Index blocks, threads;
  Entry entry;
  std::shared_ptr<void> arguments;

  void run() const;
};
int blocks_per_multiprocessor(int threads);

// Memory: memory.cpp and access.cpp.

constexpr size_t GRANULE = 2 << 20;
constexpr int UNUSED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// All processes that map some memory share its stamps.
struct Stamps {
  // When each GPU last completed its stores to it.
  std::atomic<uint64_t> fenced[MOST_GPUS];
  uint64_t of_bytes[];
};

struct Mapping {
  enum Kind { Plain, Opened, Pool, Virtual, Multicast, Host } kind;
  char* start;
  size_t bytes;
  // Whose memory it is.
  int gpu;
  int file = -1;
  // A bit for each GPU that virtual memory, or another process's plain memory, has been opened to.
  unsigned users = 0;
  Stamps* stamps = nullptr;
  // Where each GPU's memory is mapped, if it is a multicast address.
  std::vector<char*> members = {};
  uint64_t id = 0;
  bool is_uncached = false;

  bool is_open_to(int user) const;
};

Mapping* mapping_at(void* address);

struct Counts {
  // Bytes that kernels have loaded from a peer and stored to it, and that copies have moved with no peer access.
  std::atomic<uint64_t> loaded[MOST_GPUS][MOST_GPUS], stored[MOST_GPUS][MOST_GPUS], staged[MOST_GPUS][MOST_GPUS];
  // Those of system scope.
  std::atomic<uint64_t> fences[MOST_GPUS];
};
extern Counts counts;

// With no mapping, kernels' accesses there are no longer checked.
void list_for_kernels(char* start, size_t bytes, Mapping* mapping);
void begin_block(int gpu);
// Between two turns of a block's threads: reads the clock, and lets some of the stores arrive that are on their way.
void pass_time();
void end_block();
// That of a load through the switch.
void check_alias_fence(const char* instruction);
// Whatever a GPU has stored to peers so far has arrived.
void complete_stores(int gpu);
