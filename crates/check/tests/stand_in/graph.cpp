// The stand-in's captures and graphs. A launch runs the nodes one by one, in a random order that their edges allow.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <thread>

#include "driver.h"

struct Node {
  std::function<void()> work;
  std::vector<uintptr_t> after;
};

struct Graph {
  uint64_t id;
  std::vector<Node> nodes;
  // The streams that are capturing. The first began.
  std::vector<Captured*> streams;
  std::vector<std::shared_ptr<void>> objects;
  // The reference that the graph's handle stands for.
  std::shared_ptr<Graph> self;

  void run() const {
    std::vector<std::vector<size_t>> followers(nodes.size());
    std::vector<size_t> waits(nodes.size()), ready;
    for (size_t node = 0; node < nodes.size(); ++node) {
      for (size_t earlier : nodes[node].after) followers[earlier].push_back(node), ++waits[node];
      if (!waits[node]) ready.push_back(node);
    }
    while (!ready.empty()) {
      std::swap(ready[random() % ready.size()], ready.back());
      size_t node = ready.back();
      ready.pop_back(), nodes[node].work();
      for (size_t follower : followers[node])
        if (!--waits[follower]) ready.push_back(follower);
    }
  }
};

void Captured::add(std::function<void()> work) {
  graph->nodes.push_back({std::move(work), tips});
  tips = {graph->nodes.size() - 1};
}

int Captured::follow(const Captured& event) {
  if (!event.graph || (graph && graph != event.graph)) return CAPTURE_ISOLATION;
  if (event.graph->streams.empty()) return CAPTURED_EVENT;
  if (!graph) (graph = event.graph)->streams.push_back(this);
  for (uintptr_t tip : event.tips)
    if (!std::count(tips.begin(), tips.end(), tip)) tips.push_back(tip);
  return 0;
}

// The thread that began each open capture, by its id.
static std::map<uint64_t, std::thread::id> capturers;
static std::mutex capturers_lock;

bool Captured::is_open_elsewhere() const {
  std::lock_guard guard(capturers_lock);
  auto found = graph ? capturers.find(graph->id) : capturers.end();
  return found != capturers.end() && found->second != std::this_thread::get_id();
}

using Executable = std::shared_ptr<const Graph>;

extern "C" {

int cuStreamBeginCapture_v2(Stream* stream, int) {
  static uint64_t captures;
  std::lock_guard guard(capturers_lock);
  Captured& origin = captured(stream);
  if (origin.graph) return INVALID_VALUE;
  origin = {std::make_shared<Graph>(), {}};
  capturers[origin.graph->id = ++captures] = std::this_thread::get_id();
  return origin.graph->streams = {&origin}, 0;
}

int cuStreamGetCaptureInfo_v3(Stream* stream, int* status, uint64_t* id, Graph** graph, uintptr_t** tips, void** edges, size_t* count) {
  Captured& place = captured(stream);
  if (place.graph) give(id, place.graph->id), give(graph, place.graph.get()), give(tips, place.tips.data()), give(edges, nullptr);
  return give(count, place.tips.size()), give(status, place.graph != nullptr);
}

// Events keep the capture, so its contents move to a graph of their own.
int cuStreamEndCapture(Stream* stream, Graph** ended) {
  auto [capture, tips] = captured(stream);
  if (!capture || capture->streams[0] != &captured(stream)) return INVALID_VALUE;
  dawdle();
  std::lock_guard guard(capturers_lock);
  capturers.erase(capture->id);
  for (Captured* member : capture->streams) *member = {};
  capture->streams.clear();
  auto graph = std::make_shared<Graph>(std::move(*capture));

  std::vector<bool> is_joined(graph->nodes.size());
  for (size_t tip : tips) is_joined[tip] = true;
  for (size_t node = is_joined.size(); node--;) {
    if (!is_joined[node]) return give(ended, nullptr), CAPTURE_UNJOINED;
    for (size_t earlier : graph->nodes[node].after) is_joined[earlier] = true;
  }
  return give(ended, (graph->self = graph).get());
}

int cuUserObjectCreate(std::shared_ptr<void>** object, void* owner, void (*release)(void*)) { return give(object, new std::shared_ptr<void>(owner, release)); }
int cuGraphRetainUserObject(Graph* graph, std::shared_ptr<void>* object) { return graph->objects.push_back(*object), delete object, 0; }
int cuGraphDestroy(Graph* graph) { return std::shared_ptr(std::move(graph->self)), 0; }
int cuGraphInstantiateWithFlags(Executable** executable, Graph* graph) { return give(executable, new Executable(graph->self)); }
int cuGraphLaunch(Executable* executable, Stream* stream) { return enqueue(stream, [graph = *executable] { graph->run(); }); }
int cuGraphExecDestroy(Executable* executable) { return delete executable, 0; }
}
