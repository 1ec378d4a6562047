// The handles that calls return.
#pragma once
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "cuda.hpp"
#include "tensors.hpp"
#include "threads.hpp"

namespace tutti_torch {

using Future = c10::intrusive_ptr<c10::ivalue::Future>;
using WorkHandle = c10::intrusive_ptr<c10d::Work>;

// What the profiler, the flight recorder and the caller learn of a call.
struct Description {
  c10d::OpType type;
  const char* title;
  Tensors inputs, outputs;
  // Collectives count from 1, and sends and receives have none.
  uint64_t number = 0;
};

// What a handle needs of its group.
struct Origin {
  int rank;
  SharedCommunicator comm;
  std::shared_ptr<ThreadPool> threads;
};

// Tells the flight recorder, and anybody else who asks, how a call has ended.
inline Future new_verdict() { return c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get()); }

inline void pronounce(const Future& verdict, const std::exception_ptr& error) {
  auto result = error ? c10d::WorkResult::COMM_ERROR : c10d::WorkResult::SUCCESS;
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Error& known) {
    if (known.kind == TUTTI_TIMEOUT) result = c10d::WorkResult::TIMEOUT;
  } catch (...) {}
  verdict->markCompleted(c10::IValue(static_cast<int64_t>(result)));
}

template <class Call>
std::exception_ptr error_of(Call call) noexcept {
  try {
    return call(), nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

class Work : public c10d::Work {
 public:
  Work(const Origin& origin, const Description& call)
      : c10d::Work(origin.rank, call.type, at::hasCallbacks() ? call.title : nullptr,
                   at::hasCallbacks() ? std::optional(call.inputs) : std::nullopt),
        origin_(origin),
        outputs_(call.outputs),
        number_(call.number) {}

  // No time, or none at all, stands for the group's timeout. After a shorter one the call goes on.
  bool wait(Milliseconds timeout = kNoTimeout) override {
    const auto start = Clock::now();
    while (timeout > kNoTimeout && !isCompleted()) {
      if (Clock::now() - start > timeout)
        throw Error(TUTTI_TIMEOUT, "the call is still under way after ", timeout.count(), " ms");
      heed_ctrl_c(start);
      std::this_thread::sleep_for(pause_since(start));
    }
    return follow(), true;
  }

  void synchronize() override { follow(); }
  void blockCurrentStream() override { follow(); }
  void abort() override { origin_.comm->abort(); }
  Tensors result() override { return follow(), outputs_; }
  uint64_t getSequencenumber() const override { return number_; }

  Future getFuture() override {
    Future future = new_future();
    if (follows_at_once()) settle(future);
    else origin_.threads->submit([self = shared(), future] { self->settle(future); });
    return future;
  }

  // Whether `follow` would return without waiting on the host.
  virtual bool follows_at_once() { return isCompleted(); }

 protected:
  // Makes what the caller does next follow the call, or throws its error.
  virtual void follow() = 0;

  c10::intrusive_ptr<Work> shared() { return c10::intrusive_ptr<Work>::reclaim_copy(this); }

  void heed_ctrl_c(Clock::time_point start) {
    if (Clock::now() - start > Milliseconds(50) && tutti_python_has_ctrl_c()) abort();
  }

  Future new_future() const {
    std::vector<c10::Device> devices;
    for (const Tensor& output : outputs_)
      if (output.is_cuda()) devices = {output.device()};
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  }

  // On a GPU, the future then stands for the current stream's work so far.
  void settle(const Future& future) {
    if (auto error = error_of([&] { follow(); })) future->setError(error);
    else future->markCompleted(c10::IValue(outputs_));
  }

  const Origin origin_;
  Tensors outputs_;
  const uint64_t number_;
};

// A collective on host memory. Whoever makes it completes it.
class HostWork : public Work {
 public:
  using Work::Work;

  void complete(const std::exception_ptr& error) { finish(error), pronounce(verdict_, error); }

  Future getFuture() override {
    if (isCompleted()) return Work::getFuture();
    Future future = new_future();
    // The future's own callbacks may wait for later calls, so they must not run on the thread that makes those.
    verdict_->addCallback([self = c10::intrusive_ptr<HostWork>::reclaim_copy(this), future](c10::ivalue::Future&) {
      self->origin_.threads->submit([self, future] { self->settle(future); });
    });
    return future;
  }

  Future getFutureResult() override { return verdict_; }
  // Only newer versions of PyTorch ask.
  virtual bool hasFutureResult() const { return true; }

 protected:
  void follow() override {
    std::unique_lock lock(mutex_);
    for (const auto start = Clock::now(); !cv_.wait_for(lock, Milliseconds(50), [&] { return completed_; });) {
      lock.unlock();
      heed_ctrl_c(start);
      lock.lock();
    }
    if (exception_) std::rethrow_exception(exception_);
  }

 private:
  const Future verdict_ = new_verdict();
};

// A call on such a stream. PyTorch's allocator orders reuse only on the stream that a tensor was made on, so the
// tensors are held until the call is over, or the caller's stream follows it.
class Enqueued : public Watched {
 public:
  // It follows the call at once.
  Enqueued(SharedCommunicator comm, std::shared_ptr<cuda::SideStream> side, Tensors tensors, bool receives)
      : side(std::move(side)),
        end(this->side->stream.device()),
        receives_(receives),
        number_(++this->side->calls),
        comm_(std::move(comm)),
        held_(std::move(tensors)) {
    end.record(this->side->stream);
  }

  const std::shared_ptr<cuda::SideStream> side;
  const Future verdict = new_verdict();
  cuda::Event end;

  bool is_latest() const { return side->calls == number_; }

  void release() {
    Tensors freed;
    std::lock_guard lock(mutex_);
    freed.swap(held_);
  }

  // Only the watchdog asks.
  bool is_over() noexcept override {
    cuda::stay_beside_captures();
    bool has_ended = true;
    const auto error = error_of([&] {
      if ((has_ended = end.query())) comm_->check();
    });
    if (has_ended) pronounce(verdict, error);
    return has_ended;
  }

  // The communicator waits for its GPU calls when it is closed, but a receive may never get its message.
  bool holds_up_leaving() noexcept override {
    bool is_pending = false;
    if (receives_) error_of([&] { is_pending = !end.query(); });
    return is_pending;
  }

 private:
  const bool receives_;
  const uint64_t number_;
  const SharedCommunicator comm_;
  std::mutex mutex_;
  Tensors held_;
};

// A call on GPU memory: on a side stream if it has been `enqueued` there, and otherwise on the caller's.
class StreamWork : public Work {
 public:
  StreamWork(const Origin& origin, const Description& call, std::shared_ptr<Enqueued> enqueued, bool is_watched)
      : Work(origin, call), enqueued_(std::move(enqueued)), is_watched_(is_watched) {
    finish();
  }

  bool isCompleted() override { return !enqueued_ || enqueued_->end.query(); }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override {
    return error_of([&] { origin_.comm->check(); });
  }
  bool follows_at_once() override { return true; }

  // It is complete at once, and holds up the streams of those who use its outputs. Otherwise the current stream follows
  // the call now.
  Future getFuture() override {
    if (!enqueued_ || !enqueued_->is_latest() || outputs_.empty()) return Work::getFuture();
    Future future = new_future();
    c10::StreamGuard on_side(enqueued_->side->stream);
    if (auto error = exception()) future->setError(error);
    else future->markCompleted(c10::IValue(outputs_));
    return future;
  }

  Future getFutureResult() override {
    if (is_watched_) return enqueued_->verdict;
    throw Error(TUTTI_INVALID_USAGE, "only a call with `async_op` that is not captured has a future of its result");
  }
  virtual bool hasFutureResult() const { return is_watched_; }

 protected:
  void follow() override {
    if (enqueued_) {
      enqueued_->end.block(cuda::current_stream(enqueued_->side->stream.device()));
      enqueued_->release();
    }
    origin_.comm->check();
  }

 private:
  const std::shared_ptr<Enqueued> enqueued_;
  const bool is_watched_;
};

// The calls between `startCoalescing` and `endCoalescing`.
class CoalescedWork : public Work {
 public:
  explicit CoalescedWork(const Origin& origin) : Work(origin, {c10d::OpType::COALESCED, nullptr}) {}

  // Only the thread that coalesces calls this, before it hands the work on.
  void add(c10::intrusive_ptr<Work> work, const Tensors& outputs) {
    works_.push_back(std::move(work));
    outputs_.insert(outputs_.end(), outputs.begin(), outputs.end());
  }

  bool isCompleted() override {
    return std::all_of(works_.begin(), works_.end(), [](auto& work) { return work->isCompleted(); });
  }
  bool follows_at_once() override {
    return std::all_of(works_.begin(), works_.end(), [](auto& work) { return work->follows_at_once(); });
  }
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override {
    for (const auto& work : works_)
      if (auto error = work->exception()) return error;
    return nullptr;
  }

 protected:
  void follow() override {
    for (const auto& work : works_) work->wait();
  }

 private:
  std::vector<c10::intrusive_ptr<Work>> works_;
};

}  // namespace tutti_torch
