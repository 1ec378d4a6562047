// The stand-in's streams and events.
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <thread>
#include <utility>

#include "driver.h"

void Mark::pass(int gpu) { complete_stores(gpu), time = std::chrono::steady_clock::now(), is_passed = true; }
bool Mark::await(std::chrono::seconds limit) const {
  auto end = std::chrono::steady_clock::now() + limit;
  for (int turn = 0; !is_passed && std::chrono::steady_clock::now() < end; ++turn) turn < 100 ? std::this_thread::yield() : void(usleep(100));
  return is_passed;
}

std::shared_ptr<Mark> Event::renew() {
  auto next = std::make_shared<Mark>();
  return std::atomic_store(&mark, next), next;
}

void dawdle() {
  if (machine().has_jitter && random() % 16 == 0) usleep(random() % 400);
}

static std::mutex streams_mutex;
static auto& streams = *new std::vector<Stream*>;

// Streams share a GPU's hardware queues. Work leaves a queue in the order that it came, so what must wait holds up other streams' too.
struct HardwareQueue {
  int streams;
  // Passed once the latest work has left.
  std::shared_ptr<Mark> latest;
};

// The queue that the fewest streams have. Those of a higher priority have queues of their own.
static HardwareQueue* take_queue(int gpu, bool is_urgent) {
  static const int count = std::clamp(atoi(getenv("CUDA_DEVICE_MAX_CONNECTIONS") ?: "8"), 1, 32);
  static auto* all = new HardwareQueue[MOST_GPUS][32]();
  auto has_fewer = [](auto& one, auto& other) { return one.streams < other.streams; };
  HardwareQueue* queue = is_urgent ? new HardwareQueue() : std::min_element(all[gpu], all[gpu] + count, has_fewer);
  return ++queue->streams, queue;
}

struct Stream {
  explicit Stream(int gpu, bool is_urgent = false) : gpu(gpu) {
    std::lock_guard lock(streams_mutex);
    streams.push_back(this), queue = take_queue(gpu, is_urgent);
  }

  HardwareQueue* queue;
  int gpu;
  bool is_of_second_context = is_in_second_context();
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
  void add_in_queue(std::function<void()> next, bool is_wait) {
    std::lock_guard lock(streams_mutex);
    auto own = std::make_shared<Mark>(), earlier = std::exchange(queue->latest, own);
    add([=] {
      if (earlier && !earlier->await(std::chrono::seconds(machine().patience)))
        breach("hardware queues", "work on GPU %d is held up by that of another stream in its queue", gpu);
      own->is_passed = !is_wait, next(), own->is_passed = true;
    });
  }
  std::shared_ptr<Mark> mark() {
    auto mark = std::make_shared<Mark>();
    return add([this, mark] { mark->pass(gpu); }), mark;
  }
};

// The default streams are one for each thread and GPU.
static Stream& of(Stream* stream) {
  static thread_local Stream* defaults[MOST_GPUS];
  if (uintptr_t(stream) > 2) return *stream;
  int gpu = current_gpu("a default stream");
  return *(defaults[gpu] = defaults[gpu] ?: new Stream(gpu));
}

Captured& captured(Stream* stream) { return of(stream).captured; }
int gpu_of(Stream* stream) { return of(stream).gpu; }
void synchronize(Stream* stream) { of(stream).mark()->await(); }

int enqueue(Stream* stream, std::function<void()> work, bool is_wait) {
  wait_while_held_up();
  return captured(stream).graph ? captured(stream).add({std::move(work), nullptr, nullptr, nullptr}) : of(stream).add_in_queue(std::move(work), is_wait), 0;
}

std::vector<std::shared_ptr<Mark>> mark_streams(int gpu) {
  std::lock_guard lock(streams_mutex);
  std::vector<std::shared_ptr<Mark>> marks;
  for (Stream* stream : streams)
    if (stream->gpu == gpu && stream->is_of_second_context == is_in_second_context() && stream->is_busy) marks.push_back(stream->mark());
  return marks;
}

extern "C" {

int cuStreamCreate(Stream** stream, unsigned) { return give(stream, new Stream(current_gpu(__func__))); }
int cuStreamCreateWithPriority(Stream** stream, unsigned, int priority) { return give(stream, new Stream(current_gpu(__func__), priority < 0)); }
int cuStreamDestroy_v2(Stream* stream) { return std::lock_guard{streams_mutex}, --stream->queue->streams, 0; }
int cuStreamQuery(Stream* stream) {
  if (captured(stream).graph) return CAPTURE_UNSUPPORTED;
  return check_beside_captures(__func__), of(stream).is_busy ? NOT_READY : (complete_stores(gpu_of(stream)), 0);
}
int cuStreamSynchronize(Stream* stream) { return captured(stream).graph ? CAPTURE_UNSUPPORTED : (check_beside_captures(__func__), synchronize(stream), 0); }
int cuStreamGetDevice(Stream* stream, int* device) { return give(device, machine().ordinal_of(gpu_of(stream))); }
int cuStreamGetCtx(Stream* stream, uintptr_t* context) { return give(context, gpu_of(stream) + 1); }
int cuStreamGetId(Stream* stream, uint64_t* id) { return give(id, uintptr_t(&of(stream))); }
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned is_external) {
  if (is_external) return captured(stream).graph ? captured(stream).add({nullptr, nullptr, event, nullptr}), 0 : INVALID_VALUE;
  if (event->captured.graph || (captured(stream).graph && event->get())) return captured(stream).follow(event->captured);
  return enqueue(stream, [mark = event->get()] { if (mark) mark->await(); }, true);
}
int cuStreamWriteValue32_v2(Stream* stream, std::atomic<unsigned>* word, unsigned value) { return enqueue(stream, [=] { *word = value; }); }
int cuStreamWaitValue32_v2(Stream* stream, std::atomic<unsigned>* word, unsigned value, unsigned how) {
  enum { EQUAL = 1 };
  return how != EQUAL ? NOT_SUPPORTED : enqueue(stream, [=] { while (*word != value) usleep(50); }, true);
}

int cuEventCreate(Event** event, unsigned) { return give(event, new Event{current_gpu(__func__), {}, {}}); }
// A capture is not safe for two threads at once, so the real driver may crash here.
static void check_is_not_anothers(const char* call, const Event& event) {
  if (event.captured.is_open_elsewhere()) breach("captures", "%s has an event of a capture that another thread has open", call);
}
int cuEventDestroy_v2(Event* event) { return check_is_not_anothers(__func__, *event), delete event, 0; }
int cuEventRecord(Event* event, Stream* stream) {
  if (event->gpu != gpu_of(stream)) breach("contexts", "an event of GPU %d is recorded on a stream of GPU %d", event->gpu, gpu_of(stream));
  if (event->captured.graph != captured(stream).graph) check_is_not_anothers(__func__, *event);
  if (event->captured.graph || captured(stream).graph) event->captured = captured(stream);
  if (captured(stream).graph) return std::atomic_store(&event->mark, {}), 0;
  return enqueue(stream, [gpu = event->gpu, mark = event->renew()] { mark->pass(gpu); });
}
int cuEventQuery(Event* event) {
  return event->captured.graph ? CAPTURED_EVENT : (check_beside_captures(__func__), event->get() && !event->get()->is_passed ? NOT_READY : 0);
}
int cuEventElapsedTime_v2(float* time, Event* start, Event* end) {
  return cuEventQuery(end) ?: give(time, std::chrono::duration<float, std::milli>(end->get()->time - start->get()->time).count());
}
}
