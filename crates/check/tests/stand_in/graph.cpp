// The stand-in's captures and graphs. A launch runs the branches side by side.
#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "driver.h"

struct Node {
  Work work;
  size_t index;
  std::vector<Node*> after;
  bool is_captured;
};

struct Graph {
  uint64_t id;
  bool allocates;
  std::deque<Node> nodes;
  // The streams that are capturing. The first began.
  std::vector<Captured*> streams;
  std::vector<std::shared_ptr<void>> objects;
  // The reference that the graph's handle stands for.
  std::shared_ptr<Graph> self;
  // The conditional node's body that a capture is to fill.
  Graph* body;
};

// One launch of a graph.
class Replay {
  std::shared_ptr<const Graph> graph;
  std::vector<std::vector<size_t>> followers;
  std::vector<std::atomic<size_t>> waits;
  std::vector<std::shared_ptr<Mark>> marks;

  // Goes on with one of the nodes that are ready, and starts a thread for each other.
  void run(std::vector<size_t> ready) {
    std::vector<std::thread> branches;
    while (!ready.empty()) {
      std::swap(ready[random() % ready.size()], ready.back());
      size_t node = ready.back();
      ready.pop_back();
      for (size_t other : std::exchange(ready, {})) branches.emplace_back([=] { dawdle(), run({other}); });
      const Work& work = graph->nodes[node].work;
      if (work.run) work.run();
      if (work.waits_for && marks[node]) marks[node]->await();
      if (work.records) marks[node]->pass(work.records->gpu);
      for (size_t follower : followers[node])
        if (!--waits[follower]) ready.push_back(follower);
    }
    for (auto& branch : branches) branch.join();
  }

 public:
  explicit Replay(std::shared_ptr<const Graph> graph) : graph(graph), followers(graph->nodes.size()), waits(followers.size()), marks(followers.size()) {
    for (const Node& node : graph->nodes) {
      for (Node* earlier : node.after) followers[earlier->index].push_back(node.index), ++waits[node.index];
      if (node.work.waits_for) marks[node.index] = node.work.waits_for->get();
      if (node.work.records) marks[node.index] = node.work.records->renew();
    }
  }

  void run() {
    std::vector<size_t> first;
    for (const Node& node : graph->nodes)
      if (node.after.empty()) first.push_back(node.index);
    run(first);
  }
};

void Captured::add(Work work) { tips = {&graph->nodes.emplace_back(Node{std::move(work), graph->nodes.size(), tips, true})}; }

void Captured::note_allocation() {
  if (graph) graph->allocates = true;
}

int Captured::follow(const Captured& event) {
  if (!event.graph || (graph && graph != event.graph)) return CAPTURE_ISOLATION;
  if (event.graph->streams.empty()) return CAPTURED_EVENT;
  if (!graph) (graph = event.graph)->streams.push_back(this);
  for (Node* tip : event.tips)
    if (!std::count(tips.begin(), tips.end(), tip)) tips.push_back(tip);
  return 0;
}

enum Mode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Capturer {
  std::thread::id thread;
  Mode mode;
};

// Of each open capture, by its id.
static auto& capturers = *new std::map<uint64_t, Capturer>;
static std::mutex capturers_lock;
static thread_local struct ThreadsMode {
  Mode mode = GLOBAL;
  ~ThreadsMode() {
    if (mode != GLOBAL) breach("capture modes", "a thread ends in another mode than it began in");
  }
} threads;

bool Captured::is_open_elsewhere() const {
  std::lock_guard guard(capturers_lock);
  auto found = graph ? capturers.find(graph->id) : capturers.end();
  return found != capturers.end() && found->second.thread != std::this_thread::get_id();
}

void check_beside_captures(const char* call) {
  std::lock_guard guard(capturers_lock);
  for (auto& [_, capturer] : capturers) {
    bool is_own = capturer.thread == std::this_thread::get_id();
    if (is_own ? capturer.mode != RELAXED && threads.mode != RELAXED : capturer.mode == GLOBAL && threads.mode == GLOBAL)
      breach("capture modes", "%s spoils a capture of %s thread", call, is_own ? "this" : "another");
  }
}

using Executable = std::shared_ptr<const Graph>;

struct ConditionalParameters {
  int node_type[4];
  std::atomic<unsigned>* value;
  unsigned repeats, bodies;
  Graph** graphs;
  uintptr_t context;
};

struct KernelParameters {
  void* function;
  Index blocks, threads;
};

extern "C" {

int cuThreadExchangeStreamCaptureMode(Mode* mode) { return std::swap(*mode, threads.mode), 0; }

int cuStreamBeginCapture_v2(Stream* stream, Mode mode) {
  static uint64_t captures;
  std::lock_guard guard(capturers_lock);
  Captured& origin = captured(stream);
  if (origin.graph) return INVALID_VALUE;
  origin = {std::make_shared<Graph>(), {}};
  capturers[origin.graph->id = ++captures] = {std::this_thread::get_id(), mode};
  return origin.graph->streams = {&origin}, 0;
}

int cuStreamBeginCaptureToGraph(Stream* stream, Graph* body, Node**, void*, size_t count, Mode mode) {
  return count ? NOT_SUPPORTED : cuStreamBeginCapture_v2(stream, mode) ?: give(&captured(stream).graph->body, body);
}
int cuStreamUpdateCaptureDependencies_v2(Stream* stream, Node** nodes, void*, size_t count) { return captured(stream).tips = {nodes, nodes + count}, 0; }

int cuStreamGetCaptureInfo_v3(Stream* stream, int* status, uint64_t* id, Graph** graph, Node*** tips, void** edges, size_t* count) {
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

  std::set<const Node*> joined(tips.begin(), tips.end());
  for (auto node = graph->nodes.rbegin(); node != graph->nodes.rend(); ++node) {
    if (!node->is_captured) continue;
    if (!joined.count(&*node)) return give(ended, nullptr), CAPTURE_UNJOINED;
    joined.insert(node->after.begin(), node->after.end());
  }
  if (!graph->body) return give(ended, (graph->self = graph).get());
  for (const Node& node : graph->nodes)
    if (node.work.waits_for || node.work.records) breach("captures", "the body of a conditional node has an event node");
  return graph->body->nodes = std::move(graph->nodes), graph->body->objects = graph->objects, give(ended, graph->body);
}

int cuGraphAddEventRecordNode(Node** node, Graph* graph, Node** after, size_t count, Event* event) {
  return give(node, &graph->nodes.emplace_back(Node{{nullptr, nullptr, nullptr, event}, graph->nodes.size(), {after, after + count}, false}));
}
int cuGraphAddEventWaitNode(Node** node, Graph* graph, Node** after, size_t count, Event* event) {
  return give(node, &graph->nodes.emplace_back(Node{{nullptr, nullptr, event, nullptr}, graph->nodes.size(), {after, after + count}, true}));
}
// Until a kernel sets it, a value is not defined.
int cuGraphConditionalHandleCreate(std::atomic<unsigned>** value, Graph* graph) {
  return graph->objects.push_back(std::shared_ptr<std::atomic<unsigned>>(*value = new std::atomic<unsigned>(random() % 2))), 0;
}
int cuGraphAddNode_v2(Node** node, Graph* graph, Node** after, void*, size_t count, ConditionalParameters* parameters) {
  enum { CONDITIONAL = 13 };
  if (parameters->node_type[0] != CONDITIONAL || parameters->bodies != 1) return NOT_SUPPORTED;
  auto body = std::make_shared<Graph>();
  *(parameters->graphs = &body->body) = body.get();
  auto run = [body, value = parameters->value, repeats = parameters->repeats] {
    for (bool may = true; may && *value; may = repeats) Replay(body).run();
  };
  return give(node, &graph->nodes.emplace_back(Node{{run, nullptr, nullptr, nullptr}, graph->nodes.size(), {after, after + count}, true}));
}
int cuGraphAddDependencies_v2(Graph*, Node** from, Node** to, void*, size_t count) {
  for (; count--; ++from, ++to) {
    if (std::count((*to)->after.begin(), (*to)->after.end(), *from)) return INVALID_VALUE;
    (*to)->after.push_back(*from);
  }
  return 0;
}
int cuGraphRemoveDependencies_v2(Graph* graph, Node** from, Node** to, void*, size_t count) {
  if (graph->allocates) return NOT_SUPPORTED;
  for (; count--; ++from, ++to) {
    auto edge = std::find((*to)->after.begin(), (*to)->after.end(), *from);
    if (edge == (*to)->after.end()) return INVALID_VALUE;
    (*to)->after.erase(edge);
  }
  return 0;
}
int cuGraphGetNodes(Graph* graph, Node** nodes, size_t* count) {
  for (size_t at = 0; nodes && at < std::min(*count, graph->nodes.size()); ++at) nodes[at] = &graph->nodes[at];
  return give(count, graph->nodes.size());
}
int cuGraphNodeGetType(Node* node, int* kind) {
  constexpr int KERNEL = 0, EMPTY = 5;
  return give(kind, node->work.grid ? KERNEL : EMPTY);
}
int cuGraphKernelNodeGetParams_v2(Node* node, KernelParameters* kernel) {
  return node->work.grid ? give(kernel, KernelParameters{nullptr, node->work.grid->blocks, node->work.grid->threads}) : INVALID_VALUE;
}

int cuUserObjectCreate(std::shared_ptr<void>** object, void* owner, void (*release)(void*)) { return give(object, new std::shared_ptr<void>(owner, release)); }
int cuGraphRetainUserObject(Graph* graph, std::shared_ptr<void>* object) { return graph->objects.push_back(*object), delete object, 0; }
int cuGraphCreate(Graph** graph) {
  auto made = std::make_shared<Graph>();
  return give(graph, (made->self = made).get());
}
int cuGraphDestroy(Graph* graph) { return std::shared_ptr(std::move(graph->self)), 0; }
static std::atomic<uint64_t> executables;
uint64_t stand_in_graphs() { return executables; }
int cuGraphInstantiateWithFlags(Executable** executable, Graph* graph) { return ++executables, give(executable, new Executable(graph->self)); }
int cuGraphUpload() { return 0; }
int cuGraphLaunch(Executable* executable, Stream* stream) {
  return enqueue(stream, [replay = std::make_shared<Replay>(*executable), gpu = gpu_of(stream)] { complete_stores(gpu), replay->run(); });
}
int cuGraphExecDestroy(Executable* executable) {
  for (int gpu = 0; gpu < machine().gpus && machine().destroy_waits; ++gpu) wait_for_kernels(__func__, gpu);
  return --executables, delete executable, 0;
}
}
