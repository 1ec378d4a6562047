// A send or a receive that the host matches, by its sender and its tag.
#pragma once
#include "work.hpp"

namespace tutti_torch {

// Its request, and the memory that it uses. Only a thread that waits for it makes its timeout run.
class Request : public Watched {
 public:
  Request(SharedCommunicator comm, const Tensor& tensor, bool sends, int peer, int tag)
      : comm_(std::move(comm)), tensor_(tensor), sends_(sends) {
    const Elements elements(tensor);
    const size_t count = elements.count(tensor);
    if (sends) comm_->call(tutti_send, buffers_.input(tensor), count, elements.type, peer, tag, TUTTI_HOST, &handle_);
    else
      comm_->call(tutti_receive, buffers_.output(tensor), count, elements.type, peer, tag, nullptr, TUTTI_HOST,
                  &handle_);
  }

  const Future verdict = new_verdict();
  // These two are set before the verdict is.
  std::exception_ptr error;
  int source = -1;

  bool is_over() noexcept override {
    int has_ended = 0;
    return advance(
        [&](tutti_status& status) { comm_->attempt([&] { return tutti_test(&handle_, &has_ended, &status); }); });
  }

  bool holds_up_leaving() noexcept override {
    return !advance([&](tutti_status&) {
      int is_cancelled = 0;
      if (!sends_) tutti_cancel(&handle_, &is_cancelled);
      if (is_cancelled) throw Error(TUTTI_INVALID_USAGE, "the process group was closed before a message came");
    }) && !is_over();
  }

  void await_send() noexcept override {
    if (sends_) wait();
  }

  void wait() noexcept {
    auto block = [&](tutti_status& status) { comm_->attempt([&] { return tutti_wait(&handle_, &status); }); };
    for (const auto start = Clock::now(); !advance(block);) std::this_thread::sleep_for(pause_since(start));
  }

 private:
  // Runs `step` on the request unless another thread is using that, and returns whether it is over.
  template <class Step>
  bool advance(Step step) noexcept {
    if (is_taken_.exchange(true, std::memory_order_acquire)) return verdict->completed();
    tutti_status status = {};
    error = error_of([&] {
      step(status);
      if (!handle_) buffers_.write_back();
    });
    if (handle_) return is_taken_.store(false, std::memory_order_release), false;
    source = status.source, tensor_.reset(), buffers_ = {};
    return pronounce(verdict, error), true;
  }

  const SharedCommunicator comm_;
  Tensor tensor_;
  const bool sends_;
  Buffers buffers_;
  tutti_request* handle_ = nullptr;
  // It stays set once the request is over.
  std::atomic<bool> is_taken_ = false;
};

class HostTransfer : public Work {
 public:
  // A receive into GPU memory has `arrival` in its place, which is copied over once the caller has seen it come.
  HostTransfer(const Origin& origin, const Description& call, std::shared_ptr<Request> request, Tensor arrival)
      : Work(origin, call), request_(std::move(request)), arrival_(std::move(arrival)) {}

  bool isCompleted() override {
    if (!request_->is_over()) return false;
    std::call_once(has_concluded_, [&] {
      finish(request_->error ? request_->error : error_of([&] {
        at::AutoDispatchBelowADInplaceOrView beneath_autograd;
        if (arrival_.defined()) outputs_[0].copy_(std::exchange(arrival_, {}));
      }));
    });
    return true;
  }

  int sourceRank() const override { return request_->verdict->completed() ? request_->source : -1; }
  Future getFutureResult() override { return request_->verdict; }
  virtual bool hasFutureResult() const { return true; }

 protected:
  void follow() override {
    request_->wait(), isCompleted();
    if (auto error = exception()) std::rethrow_exception(error);
  }

 private:
  const std::shared_ptr<Request> request_;
  Tensor arrival_;
  std::once_flag has_concluded_;
};

}  // namespace tutti_torch
