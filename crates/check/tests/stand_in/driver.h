// What the parts of the stand-in's driver share.
#pragma once
#include <link.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { CAPTURE_UNSUPPORTED = 900, CAPTURE_UNJOINED = 904, CAPTURE_ISOLATION = 905, CAPTURED_EVENT = 907 };
constexpr int MOST_GPUS = 16;

struct Graph;

// Where a stream or an event stands in a capture: after these nodes.
struct Captured {
  std::shared_ptr<Graph> graph;
  std::vector<uintptr_t> tips;

  void add(std::function<void()> work);
  // Makes a stream follow an event.
  int follow(const Captured& event);
  // Whether another thread has yet to end its capture.
  bool is_open_elsewhere() const;
};

struct Stream;
Captured& captured(Stream* stream);
int enqueue(Stream* stream, std::function<void()> work);
extern "C" int cuStreamSynchronize(Stream* stream);
int current_device();
void dawdle();

// Sets an output that may be absent, and succeeds.
template <class T, class U>
int give(T* output, U value) {
  if (output) *output = value;
  return 0;
}
