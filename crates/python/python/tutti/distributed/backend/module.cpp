// The backend for PyTorch, as a Python module. `_build.py` compiles it for each version of PyTorch.
//
// - `backend` is the class that PyTorch calls, and `collectives` has its calls in terms of the C API's, using
// `tensors`.
// - `group` runs them on `threads` or on a stream, and returns the handles of `work`.
// - `host_transfer` and `stream_transfers` have the sends and receives.
// - `segments` registers the memory of PyTorch's allocator.
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.hpp"

namespace py = pybind11;

namespace tutti_torch {

tutti_comm* meet(const Store& store, int rank, int size, Milliseconds timeout) {
  py::gil_scoped_acquire gil;
  const py::object comm = py::module_::import("tutti.distributed._meeting").attr("meet")(store, rank, size, timeout);
  return reinterpret_cast<tutti_comm*>(comm.attr("_handle")().cast<uintptr_t>());
}

Tensor allocate_from_pool(long size, at::TensorOptions options) {
  py::gil_scoped_acquire gil;
  const auto allocate = py::module_::import("tutti.distributed._memory").attr("allocate");
  return allocate(size, c10::typeMetaToScalarType(options.dtype()), options.device()).cast<Tensor>();
}

// PyTorch's pluggable allocator finds these two by their names. It takes null for a lack of memory.
extern "C" [[gnu::visibility("default")]] void* tutti_torch_allocate(size_t bytes, int device, void* /*stream*/) {
  void* start = nullptr;
  return tutti_mem_alloc(device, bytes, &start) ? nullptr : start;
}

// PyTorch counts on a free to wait for the GPU's kernels, as `cudaFree` does.
extern "C" [[gnu::visibility("default")]] void tutti_torch_free(void* start, size_t, int device, void* /*stream*/) {
  error_of([&] { c10::impl::VirtualGuardImpl(at::kCUDA).synchronizeDevice(device); });
  tutti_mem_free(start);
}

namespace {

std::mutex groups_mutex;
std::vector<std::weak_ptr<Group>> groups;

// A thread that came back from a call while the interpreter ended could crash the process.
void close_all() {
  std::unique_lock lock(groups_mutex);
  const auto all = std::exchange(groups, {});
  lock.unlock();
  for (const auto& weak : all)
    if (auto group = weak.lock(); group && !group->is_inherited())
      group->close(GRACE), group->origin.threads->finish(GRACE);
}

const char* class_of(const Error& error) {
  switch (error.kind) {
    case TUTTI_INVALID_ARGUMENT: return error.is_of_type ? "UnsupportedTypeError" : "InvalidArgumentError";
    case TUTTI_INVALID_USAGE: return "InvalidUsageError";
    case TUTTI_UNAVAILABLE: return "UnavailableError";
    case TUTTI_MISMATCH: return "MismatchError";
    case TUTTI_RANK_DIED: return "RankDiedError";
    case TUTTI_RANK_LEFT: return "RankLeftError";
    case TUTTI_TIMEOUT: return "RankTimeoutError";
    case TUTTI_ABORTED: return "AbortedError";
    case TUTTI_CUDA_ERROR: return "CudaError";
    case TUTTI_LEFT_OUT: return "LeftOutError";
    case TUTTI_NO_QUORUM: return "NoQuorumError";
    case TUTTI_OUT_OF_MEMORY: return "OutOfMemoryError";
    default: return "TuttiError";
  }
}

void raise_in_python(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // Ctrl-C has aborted the call, and its own exception comes first.
    if (PyErr_CheckSignals()) return;
    const py::object kind = py::module_::import("tutti.errors").attr(class_of(error));
    const py::object made = kind(error.what(), error.ranks, error.call < 0 ? std::nullopt : std::optional(error.call));
    made.attr("is_fatal") = error.is_fatal;
    PyErr_SetObject(kind.ptr(), made.ptr());
  }
}

}  // namespace

void close_at_exit(const std::shared_ptr<Group>& group) {
  std::lock_guard lock(groups_mutex);
  groups.erase(std::remove_if(groups.begin(), groups.end(), [](auto& weak) { return weak.expired(); }), groups.end());
  groups.push_back(group);
}

PYBIND11_MODULE(_backend, module) {
  py::register_exception_translator(raise_in_python);
  py::module_::import("atexit").attr("register")(py::cpp_function(close_all, py::call_guard<py::gil_scoped_release>()));

  auto copy = [](const Options& options, py::args) { return c10::make_intrusive<Options>(options); };
  py::class_<Options, c10::intrusive_ptr<Options>, c10d::Backend::Options>(module, "Options")
      .def("__copy__", copy)
      .def("__deepcopy__", copy);

  auto make = [](const Store& store, int rank, const std::vector<uint64_t>& global_ranks, Milliseconds timeout) {
    return c10::make_intrusive<Backend>(meet(store, rank, int(global_ranks.size()), timeout), global_ranks, timeout);
  };
  auto share = [](const Backend& backend) {
    const auto handle = backend.communicator().handle();
    if (!handle) throw Error(TUTTI_INVALID_USAGE, "the process group is closed");
    return py::module_::import("tutti")
        .attr("Communicator")
        .attr("_from_handle")(reinterpret_cast<uintptr_t>(handle.get()));
  };
  auto allocator = [](const Backend&) { return py::module_::import("tutti.distributed._memory").attr("allocator")(); };
  py::class_<Backend, c10::intrusive_ptr<Backend>, c10d::Backend>(module, "Backend")
      .def(py::init(make))
      .def_property_readonly("options", &Backend::options)
      .def_property_readonly("comm", share)
      .def_property_readonly("mem_allocator", allocator)
      // That allocator's memory is registered from the start, and any other is staged or registered by its segments.
      .def("register_mem_pool", [](Backend&, py::args, py::kwargs) {})
      .def("deregister_mem_pool", [](Backend&, py::args, py::kwargs) {})
      // PyTorch calls it on the ranks that a new group leaves out. Here those take no part.
      .def("perform_nocolor_split", [](Backend&, py::object) {})
      .def("_set_default_timeout", &Backend::setTimeout);
}

}  // namespace tutti_torch
