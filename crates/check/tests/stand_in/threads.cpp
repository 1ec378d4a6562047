// CUDA's threads on a CPU. A block is one system thread, and its threads are fibres that take turns in a random order.
// A fibre runs until it polls or comes to a barrier, so a missing barrier shows as a wrong result.
#include <sched.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <random>
#include <thread>

#include "driver.h"

namespace stand_in {

__thread Position position;

constexpr unsigned MOST_THREADS = 1024;
constexpr size_t STACK = 128 << 10;

// Threads that have ended count as having come.
struct Barrier {
  unsigned members, come, openings;
  // For an even opening and an odd one.
  Met met[2];

  void open_if_full() {
    if (come && come == members) come = 0, ++openings;
  }
};

struct Fibre {
  void* state[5];
  bool has_begun, has_ended, is_polling;
  Barrier* barrier;
  unsigned opening;
};

// Making a fibre takes system calls, so each system thread keeps its own for all the blocks that it runs.
struct Runner {
  const Grid* grid;
  char* stacks;
  Fibre fibres[MOST_THREADS];
  Barrier warps[MOST_THREADS / 32], all;
  unsigned current;
  bool has_polled;
  void* scheduler[5];
};

static __thread Runner* runner;

static unsigned warp_threads() { return is_amd ? 64 : 32; }

[[gnu::noinline]] static void jump(void** state) { __builtin_longjmp(state, 1); }

[[gnu::noinline]] static void pass_turn() {
  if (!__builtin_setjmp(runner->fibres[runner->current].state)) jump(runner->scheduler);
}

void poll() {
  bool& is_polling = runner->fibres[runner->current].is_polling;
  is_polling = runner->has_polled = true, pass_turn(), is_polling = false;
}

void reconverge() {
  const Fibre* warp = runner->fibres + runner->current / warp_threads() * warp_threads();
  auto limit = std::chrono::steady_clock::now() + std::chrono::seconds(machine().patience);
  for (; std::any_of(warp, warp + warp_threads(), [](auto& fibre) { return fibre.is_polling; }); runner->has_polled = true, pass_turn())
    if (std::chrono::steady_clock::now() > limit) breach("lockstep", "a thread's wait is over, and another of its wave goes on polling");
}

const Met& meet(bool is_warp, unsigned long long own) {
  Barrier& barrier = is_warp ? runner->warps[runner->current / warp_threads()] : runner->all;
  Fibre& fibre = runner->fibres[runner->current];
  Met& met = barrier.met[barrier.openings % 2];
  if (!barrier.come++) met = {};
  met.not_zero += own != 0, met.values[runner->current % warp_threads()] = own;
  fibre.barrier = &barrier, fibre.opening = barrier.openings;
  barrier.open_if_full();
  pass_turn();
  return met;
}

static void fibre_main() {
  for (;; pass_turn()) {
    runner->grid->entry(runner->grid->arguments.get(), nullptr);
    runner->fibres[runner->current].has_ended = true;
    for (Barrier* barrier : {&runner->all, &runner->warps[runner->current / warp_threads()]}) --barrier->members, barrier->open_if_full();
  }
}

[[gnu::noinline]] static void give_turn(Fibre& fibre, char* stack) {
  if (__builtin_setjmp(runner->scheduler)) return;
  if (fibre.has_begun) jump(fibre.state);
  fibre.has_begun = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stack, 0, STACK};
  makecontext(&context, fibre_main, 0);
  setcontext(&context);
}

static void run_block(const Grid& grid, unsigned number) {
  static std::atomic<unsigned> blocks_so_far;
  Runner& here = *runner;
  std::vector<unsigned> order(grid.threads.count());
  here.grid = &grid, position = {{}, grid.blocks.at(number), grid.threads, grid.blocks};
  for (unsigned thread = 0; thread < order.size(); ++thread) {
    order[thread] = thread, ++here.all.members, ++here.warps[thread / warp_threads()].members;
    here.fibres[thread].has_ended = false, here.fibres[thread].barrier = nullptr;
  }
  begin_block(grid.gpu);
  for (std::minstd_rand dice(++blocks_so_far); here.all.members;) {
    std::shuffle(order.begin(), order.end(), dice);
    bool has_moved = here.has_polled = false;
    pass_time();
    for (unsigned thread : order) {
      Fibre& fibre = here.fibres[thread];
      if (fibre.has_ended || (fibre.barrier && fibre.barrier->openings == fibre.opening)) continue;
      here.current = thread, position.thread = grid.threads.at(thread), fibre.barrier = nullptr, has_moved = true;
      give_turn(fibre, here.stacks + thread * STACK);
    }
    if (!has_moved) breach("barriers", "a block's threads wait at different barriers");
    if (here.has_polled) sched_yield();
  }
  end_block();
}

// Runs work on a system thread that has fibres.
static void start(std::function<void()> work) {
  static auto& mutex = *new std::mutex;
  static auto& queue = *new std::deque<std::function<void()>>;
  static auto& has_work = *new std::condition_variable;
  static size_t idle;
  std::lock_guard lock(mutex);
  queue.push_back(std::move(work));
  if (queue.size() <= idle) return has_work.notify_one();
  std::thread([] {
    runner = new Runner();
    runner->stacks = static_cast<char*>(mmap(nullptr, MOST_THREADS * STACK, PROT_READ | PROT_WRITE, UNUSED | MAP_STACK, -1, 0));
    for (std::unique_lock lock(mutex);; lock.lock()) {
      ++idle, has_work.wait(lock, [] { return !queue.empty(); }), --idle;
      auto next = std::move(queue.front());
      queue.pop_front(), lock.unlock(), next();
    }
  }).detach();
}

}  // namespace stand_in

int blocks_per_multiprocessor(int threads) { return std::min(4, 1024 / threads); }

// A GPU runs no more of a process's blocks at once than fit, so those that wait for each other must all fit.
void Grid::run() const {
  struct Room {
    std::mutex mutex;
    std::condition_variable has_changed;
    // In twelfths of a multiprocessor.
    int taken = 0;
  };
  static Room* rooms = new Room[MOST_GPUS];
  Room& room = rooms[gpu];
  int share = 12 / blocks_per_multiprocessor(threads.count()), running = 0;
  std::unique_lock lock(room.mutex);
  for (unsigned number = 0; number < blocks.count(); ++number) {
    while (room.taken + share > 12 * machine().multiprocessors)
      if (room.has_changed.wait_for(lock, std::chrono::seconds(machine().patience)) == std::cv_status::timeout)
        breach("residency", "block %u of %u finds no room on GPU %d, and no other block ends", number, blocks.count(), gpu);
    room.taken += share, ++running;
    stand_in::start([&, number] {
      stand_in::run_block(*this, number);
      std::lock_guard lock(room.mutex);
      room.taken -= share, --running, room.has_changed.notify_all();
    });
  }
  room.has_changed.wait(lock, [&] { return running == 0; });
}
