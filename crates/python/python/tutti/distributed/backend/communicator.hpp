// A communicator of the C API, with its errors as exceptions.
#pragma once
#include <c10/util/StringUtil.h>

#include <chrono>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "tutti.h"

// The Python module has these beside the C API: see its backend.rs.
extern "C" int tutti_python_has_ctrl_c();
extern "C" tutti_result tutti_python_until_ctrl_c(tutti_result (*call)(void*), void* context);

namespace tutti_torch {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

// It reaches Python as one of the classes of `tutti.errors`.
struct Error : std::runtime_error {
  tutti_result kind;
  std::vector<int> ranks;
  long long call = -1;
  bool is_fatal = false, is_of_type = false;

  template <class... Words>
  Error(tutti_result kind, const Words&... words) : std::runtime_error(c10::str(words...)), kind(kind) {}
};

template <class... Words>
void require(bool holds, const Words&... words) {
  if (!holds) throw Error(TUTTI_INVALID_ARGUMENT, words...);
}

// One rank of a communicator, by its numbers in the process group and in the job.
struct Member {
  int rank;
  uint64_t global_rank;
};

class Communicator {
 public:
  // It takes `handle` over. That is null until `join`.
  Communicator(tutti_comm* handle, std::vector<Member> members)
      : members(std::move(members)), handle_(handle, tutti_comm_destroy) {}

  const std::vector<Member> members;

  // Makes a call of the C API that takes the communicator first.
  template <class Function, class... Arguments>
  void call(Function function, Arguments... arguments) const {
    auto held = handle();
    if (!held) throw Error(TUTTI_INVALID_USAGE, "the process group is closed");
    attempt([&] { return function(held.get(), arguments...); });
  }

  // Throws the error of any call of the C API that is about this communicator.
  template <class Call>
  void attempt(Call call) const {
    auto run = [](void* context) { return (*static_cast<Call*>(context))(); };
    if (tutti_result kind = tutti_python_until_ctrl_c(run, &call)) throw latest_error(kind);
  }

  void join(const tutti_unique_id& id, int rank, Milliseconds timeout) {
    tutti_comm* made = nullptr;
    attempt([&] { return tutti_comm_join(&id, rank, int(members.size()), seconds(timeout), &made); });
    std::lock_guard lock(mutex_);
    handle_.reset(made, tutti_comm_destroy);
  }

  // These three do nothing once it is closed.
  void check() const {
    if (auto held = handle()) attempt([&] { return tutti_comm_check(held.get()); });
  }
  void abort() const {
    if (auto held = handle()) tutti_comm_abort(held.get());
  }
  void set_timeout(Milliseconds timeout) const {
    if (auto held = handle()) attempt([&] { return tutti_comm_set_timeout(held.get(), seconds(timeout)); });
  }

  // The rank leaves once no call is under way.
  void close() {
    std::shared_ptr<tutti_comm> last;
    std::lock_guard lock(mutex_);
    last.swap(handle_);
  }

  std::shared_ptr<tutti_comm> handle() const {
    std::lock_guard lock(mutex_);
    return handle_;
  }

 private:
  // The C API takes 0 for its default.
  static double seconds(Milliseconds timeout) { return std::max<double>(timeout.count(), 1) / 1000; }

  Error latest_error(tutti_result kind) const {
    const int* ranks = nullptr;
    const int count = tutti_error_ranks(&ranks);
    std::vector<int> blamed;
    std::string names;
    for (int at = 0; at < count && ranks[at] < int(members.size()); ++at) {
      const Member& member = members[ranks[at]];
      blamed.push_back(member.rank);
      if (member.global_rank != uint64_t(ranks[at]))
        names += c10::str(names.empty() ? " (" : "; ", "rank ", ranks[at], " here is global rank ", member.global_rank);
    }
    Error error(kind, tutti_error_message(), names, names.empty() ? "" : ")");
    error.ranks = blamed, error.call = tutti_error_call(), error.is_fatal = tutti_error_is_fatal();
    return error;
  }

  mutable std::mutex mutex_;
  std::shared_ptr<tutti_comm> handle_;
};

using SharedCommunicator = std::shared_ptr<Communicator>;

}  // namespace tutti_torch
