// A group's threads. Nobody joins them: one that frees a tensor may need the GIL, which whoever drops the group holds.
#pragma once
#include <condition_variable>
#include <deque>
#include <functional>
#include <thread>

#include "communicator.hpp"

namespace tutti_torch {

constexpr char THREAD_NAME[] = "tutti-torch";

// It must not throw.
using Job = std::function<void()>;

// No job waits for another to end, since a future's callback may wait for a later future.
class ThreadPool : public std::enable_shared_from_this<ThreadPool> {
 public:
  void submit(Job job) {
    std::lock_guard lock(mutex_);
    if (jobs_.size() >= idle_) {
      std::thread([self = shared_from_this()] { self->serve(); }).detach();
      ++idle_, ++threads_;
    }
    jobs_.push_back(std::move(job));
    has_job_.notify_one();
  }

  // Waits at most `limit` for its threads to end. From now on each does so as soon as it is idle.
  void finish(Milliseconds limit) {
    std::unique_lock lock(mutex_);
    is_finishing_ = true;
    has_job_.notify_all();
    has_ended_.wait_for(lock, limit, [&] { return threads_ == 0; });
  }

 private:
  void serve() {
    pthread_setname_np(pthread_self(), THREAD_NAME);
    std::unique_lock lock(mutex_);
    auto has_news = [&] { return !jobs_.empty() || is_finishing_; };
    while (has_job_.wait_for(lock, std::chrono::seconds(10), has_news) && !jobs_.empty()) {
      Job job = std::move(jobs_.front());
      jobs_.pop_front(), --idle_;
      lock.unlock();
      // It holds tensors, so it goes before the lock is taken.
      std::exchange(job, nullptr)();
      lock.lock();
      ++idle_;
    }
    --idle_, --threads_;
    has_ended_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable has_job_, has_ended_;
  std::deque<Job> jobs_;
  size_t threads_ = 0, idle_ = 0;
  bool is_finishing_ = false;
};

// Runs a group's collectives on the host one at a time, in the order that they were made.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  explicit Queue(std::shared_ptr<ThreadPool> threads) : threads_(std::move(threads)) {}

  // A job that `is_awaited` runs on this thread, unless others are ahead of it.
  void submit(Job job, bool is_awaited) {
    std::unique_lock lock(mutex_);
    const bool is_first = !std::exchange(is_busy_, true);
    if (is_first && is_awaited) {
      lock.unlock();
      job();
      lock.lock();
      is_busy_ = !jobs_.empty();
    } else {
      jobs_.push_back(std::move(job));
    }
    if (is_first && is_busy_) threads_->submit([self = shared_from_this()] { self->drain(); });
  }

  bool is_idle() const {
    std::lock_guard lock(mutex_);
    return !is_busy_;
  }

 private:
  void drain() {
    std::unique_lock lock(mutex_);
    while (!jobs_.empty()) {
      Job job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      std::exchange(job, nullptr)();
      lock.lock();
    }
    is_busy_ = false;
  }

  const std::shared_ptr<ThreadPool> threads_;
  mutable std::mutex mutex_;
  std::deque<Job> jobs_;
  bool is_busy_ = false;
};

// A call that ends without telling anybody. It holds its tensors until then, whatever becomes of its handle.
struct Watched {
  virtual ~Watched() = default;
  // Looks whether it is over. Any thread may ask, at any time.
  virtual bool is_over() noexcept = 0;
  // Whether a rank that leaves must wait for it first. It gives up what need not happen.
  virtual bool holds_up_leaving() noexcept { return false; }
  // Returns when it is over, if it is a send on the host.
  virtual void await_send() noexcept {}
};

// Keeps such calls until they are over.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  explicit Watchdog(std::shared_ptr<ThreadPool> threads) : threads_(std::move(threads)) {}

  void watch(std::shared_ptr<Watched> call) {
    std::lock_guard lock(mutex_);
    calls_.push_back(std::move(call));
    if (!std::exchange(is_running_, true)) threads_->submit([self = shared_from_this()] { self->run(); });
  }

  std::vector<std::shared_ptr<Watched>> calls() const {
    std::lock_guard lock(mutex_);
    return calls_;
  }

 private:
  void run() {
    // By this name, the search for deadlocks knows that the thread starts no call.
    pthread_setname_np(pthread_self(), "tutti-progress");
    for (bool goes_on = true; goes_on;) {
      std::this_thread::sleep_for(Milliseconds(5));
      // Only this thread removes any, so these stay the first. They are freed outside the lock.
      const auto seen = calls();
      std::vector<std::shared_ptr<Watched>> open;
      for (const auto& call : seen)
        if (!call->is_over()) open.push_back(call);
      std::lock_guard lock(mutex_);
      open.insert(open.end(), calls_.begin() + seen.size(), calls_.end());
      calls_ = std::move(open);
      goes_on = is_running_ = !calls_.empty();
    }
    pthread_setname_np(pthread_self(), THREAD_NAME);
  }

  const std::shared_ptr<ThreadPool> threads_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Watched>> calls_;
  bool is_running_ = false;
};

// The next sleep of a thread that polls, which keeps it from being much later than it has to be.
inline Clock::duration pause_since(Clock::time_point start) {
  return std::clamp<Clock::duration>((Clock::now() - start) / 8, std::chrono::microseconds(20), Milliseconds(20));
}

}  // namespace tutti_torch
