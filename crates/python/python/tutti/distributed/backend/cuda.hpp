// The little that PyTorch's generic streams lack. It is looked up at run time, so that compiling needs none of CUDA's
// headers. PyTorch for ROCm calls its GPUs CUDA's too.
#pragma once
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>
#include <unistd.h>

#include <set>

#include "communicator.hpp"

namespace tutti_torch::cuda {

// A function that returns 0 for success, or null unless its library has been loaded.
template <class... Arguments>
auto find(const char* library, const char* name) {
  void* loaded = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<int (*)(Arguments...)>(loaded ? dlsym(loaded, name) : nullptr);
}

// HIP's is found through PyTorch, which brings its own copy.
template <class... Arguments>
auto find_in_driver(const char* of_cuda, const char* of_hip) {
  const auto in_hip = find<Arguments...>("libtorch_hip.so", of_hip);
  return in_hip ? in_hip : find<Arguments...>("libcuda.so.1", of_cuda);
}

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Any thread may use or destroy it. PyTorch's own would make a context on that thread's GPU, which is the first unless
// it has chosen one.
class Event {
 public:
  explicit Event(c10::Device device) : device_(device) {}
  ~Event() {
    // A forked child cannot call CUDA.
    if (getpid() != process_) event_.release();
    if (!event_) return;
    c10::DeviceGuard on_device(device_);
    event_.reset();
  }

  void record(const c10::Stream& stream) { event_->record(stream); }
  void block(const c10::Stream& stream) const { event_->block(stream); }
  bool query() const {
    c10::DeviceGuard on_device(device_);
    return event_->query();
  }

 private:
  const c10::Device device_;
  const pid_t process_ = getpid();
  std::unique_ptr<c10::Event> event_ = std::make_unique<c10::Event>(c10::kCUDA);
};

// A stream of ours, on which calls run beside the caller's work. PyTorch hands out 32 in turn, and a receive would hold
// up a send on the same one, so it takes one that no other of these has.
class SideStream {
 public:
  explicit SideStream(c10::Device device) : stream(take(device)), start(device) {}
  ~SideStream() {
    std::lock_guard lock(mutex_);
    taken_->erase(taken_->find(stream.hash()));
  }

  const c10::Stream stream;
  // The holder of the group's lock for GPU calls records this before each call, and counts it.
  Event start;
  std::atomic<uint64_t> calls = 0;

 private:
  static c10::Stream take(c10::Device device) {
    std::lock_guard lock(mutex_);
    for (int turn = 1;; ++turn) {
      const auto next =
          c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
      if (turn == 32 || !taken_->count(next.hash())) return taken_->insert(next.hash()), next;
    }
  }

  static inline std::mutex mutex_;
  // It outlasts all groups.
  static inline auto* const taken_ = new std::multiset<uint64_t>;
};

// The current stream, as the C API takes it.
inline tutti_stream current_handle(c10::Device device) {
  static const auto get = find<int32_t, void**>("libtorch.so", "aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  if (!get || get(device.index(), &stream)) throw Error(TUTTI_UNAVAILABLE, "PyTorch has no CUDA stream for ", device);
  return stream;
}

inline bool is_capturing(c10::Device device) {
  static const auto ask = find_in_driver<void*, int*>("cuStreamIsCapturing", "hipStreamIsCapturing");
  int status = 0;
  return ask && ask(current_handle(device), &status) == 0 && status != 0;
}

// Whether anything in this process has started the driver.
inline bool has_started() {
  void* context = nullptr;
  const auto ask = find_in_driver<void**>("cuCtxGetCurrent", "hipCtxGetCurrent");
  return ask && ask(&context) == 0;
}

// Keeps this thread's calls from spoiling another thread's capture.
inline void stay_beside_captures() {
  static const auto exchange =
      find_in_driver<int*>("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode");
  int relaxed = 2;
  if (exchange) exchange(&relaxed);
}

}  // namespace tutti_torch::cuda
