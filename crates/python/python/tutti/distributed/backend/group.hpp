// Where a process group's calls run: on a thread, in the order that they were made, or on a stream.
#pragma once
#include <unistd.h>

#include "host_transfer.hpp"
#include "segments.hpp"

namespace tutti_torch {

// Makes blocking calls on host memory, or enqueues those on GPU memory.
using Body = std::function<void(const Communicator&, tutti_stream)>;

// What an exit gives the calls that nobody has waited for, and what an abort gives them to end.
constexpr Milliseconds GRACE(2000);

class Group {
 public:
  Group(SharedCommunicator comm, int rank, Milliseconds timeout)
      : origin{rank, comm, std::make_shared<ThreadPool>()}, timeout_(timeout), comms_{comm} {}

  const Origin origin;
  // Held while a call is put on a stream.
  std::recursive_mutex gpu_mutex;

  // A `timeout` that is not negative replaces the group's during the call.
  c10::intrusive_ptr<Work> on_host(const Description& call, Body body, bool is_async, Milliseconds timeout) {
    auto work = c10::make_intrusive<HostWork>(origin, call);
    auto job = [work, body = std::move(body), comm = origin.comm, timeout, usual = timeout_.load()] {
      const bool is_timed = timeout >= Milliseconds(0);
      auto error = error_of([&] {
        at::AutoDispatchBelowADInplaceOrView beneath_autograd;
        if (is_timed) comm->set_timeout(timeout);
        body(*comm, TUTTI_HOST);
      });
      if (is_timed) error_of([&] { comm->set_timeout(usual); });
      work->complete(error);
    };
    queue_->submit(std::move(job), !is_async);
    if (!is_async) work->wait();
    return work;
  }

  c10::intrusive_ptr<Work> on_gpu(const Description& call, const Body& body, bool is_async, c10::Device device) {
    std::lock_guard lock(gpu_mutex);
    attach(device);
    if (is_async) return on_side_stream(origin.comm, side_stream_, call, body);
    c10::DeviceGuard on_device(device);
    at::AutoDispatchBelowADInplaceOrView beneath_autograd;
    body(*origin.comm, cuda::current_handle(device));
    return c10::make_intrusive<StreamWork>(origin, call, nullptr, false);
  }

  // The call follows the work of the current stream so far, unless it is to come `after` an earlier event. The caller
  // holds `gpu_mutex`.
  c10::intrusive_ptr<Work> on_side_stream(const SharedCommunicator& comm, const std::shared_ptr<cuda::SideStream>& side,
                                          const Description& call, const Body& body,
                                          const cuda::Event* after = nullptr) {
    const c10::Device device = side->stream.device();
    c10::DeviceGuard on_device(device);
    const bool is_captured = cuda::is_capturing(device);
    if (!after) side->start.record(cuda::current_stream(device));
    (after ? *after : side->start).block(side->stream);
    {
      // Copies belong to this stream, so they can be freed as soon as they are enqueued.
      c10::StreamGuard on_side(side->stream);
      at::AutoDispatchBelowADInplaceOrView beneath_autograd;
      body(*comm, cuda::current_handle(device));
    }
    Tensors held = call.inputs;
    held.insert(held.end(), call.outputs.begin(), call.outputs.end());
    // Nothing can watch a captured call, so the allocator must keep its memory if its handle is dropped.
    for (const Tensor& tensor : held)
      if (is_captured && tensor.is_cuda()) tensor.record_stream(side->stream);
    const bool receives = call.number == 0 && !call.outputs.empty();
    auto enqueued = std::make_shared<Enqueued>(comm, side, std::move(held), receives);
    if (!is_captured) watchdog_->watch(enqueued);
    return c10::make_intrusive<StreamWork>(Origin{origin.rank, comm, origin.threads}, call, enqueued, !is_captured);
  }

  // All ranks do this together, as a collective on the host.
  void attach(c10::Device device) {
    std::lock_guard lock(gpu_mutex);
    if (side_stream_ && side_stream_->stream.device() == device) return;
    auto body = [device](const Communicator& comm, tutti_stream) { comm.call(tutti_comm_attach, int(device.index())); };
    on_host({c10d::OpType::UNKNOWN, nullptr}, body, false, c10d::kUnsetTimeout);
    side_stream_ = std::make_shared<cuda::SideStream>(device);
    at::globalContext().lazyInitDevice(at::kCUDA);
    Segments::follow();
  }

  // That of the group's calls on GPU memory, once there have been any.
  std::optional<c10::Device> device() {
    std::lock_guard lock(gpu_mutex);
    return side_stream_ ? std::optional(side_stream_->stream.device()) : std::nullopt;
  }

  std::shared_ptr<Request> post(const Tensor& tensor, bool sends, int peer, int tag) {
    auto request = std::make_shared<Request>(origin.comm, tensor, sends, peer, tag);
    if (!request->is_over()) watchdog_->watch(request);
    return request;
  }

  // A further communicator, which shares the group's timeout and its end.
  void adopt(SharedCommunicator comm) {
    std::lock_guard lock(comms_mutex_);
    comms_.push_back(std::move(comm));
  }

  Milliseconds timeout() const { return timeout_; }

  void set_timeout(Milliseconds timeout) {
    timeout_ = timeout;
    for (const auto& comm : comms()) comm->set_timeout(timeout);
  }

  void abort() {
    for (const auto& comm : comms()) comm->abort();
  }

  // Cancels the receives that nothing has matched, waits for all other calls, and leaves. It aborts at the `limit`.
  void close(std::optional<Milliseconds> limit = {}) {
    if (is_inherited()) return;
    // Unlike a poll, a wait for a send finds out that its receiver is waiting for this rank.
    if (!limit)
      for (const auto& call : watchdog_->calls()) call->await_send();
    if (!await_host_calls(limit.value_or(timeout()))) abort(), await_host_calls(GRACE);
    for (const auto& comm : comms()) comm->close();
  }

  // A forked child has none of its threads.
  bool is_inherited() const { return getpid() != process_; }

 private:
  std::vector<SharedCommunicator> comms() {
    std::lock_guard lock(comms_mutex_);
    return comms_;
  }

  bool await_host_calls(Milliseconds limit) {
    for (const auto start = Clock::now(); Clock::now() - start < limit && !tutti_python_has_ctrl_c();) {
      bool is_idle = queue_->is_idle();
      for (const auto& call : watchdog_->calls()) is_idle &= !call->holds_up_leaving();
      if (is_idle) return true;
      std::this_thread::sleep_for(pause_since(start));
    }
    return false;
  }

  const pid_t process_ = getpid();
  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>(origin.threads);
  const std::shared_ptr<Watchdog> watchdog_ = std::make_shared<Watchdog>(origin.threads);
  std::atomic<Milliseconds> timeout_;
  std::shared_ptr<cuda::SideStream> side_stream_;
  std::mutex comms_mutex_;
  std::vector<SharedCommunicator> comms_;
};

}  // namespace tutti_torch
