// The class that PyTorch's dispatcher calls. One serves both CPU and CUDA tensors.
//
// It overrides the older names of those methods that have two, since every version forwards to them.
#pragma once
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "collectives.hpp"
#include "stream_transfers.hpp"

namespace tutti_torch {

using Store = c10::intrusive_ptr<c10d::Store>;
using Lists = std::vector<Tensors>;
using c10d::OpType;

// Makes a communicator of the ranks that come to a store. module.cpp defines it.
tutti_comm* meet(const Store& store, int rank, int size, Milliseconds timeout);
// Has the interpreter's exit close a group, unless that is gone by then.
void close_at_exit(const std::shared_ptr<Group>& group);
// Makes a tensor on a GPU, from a pool of Tutti's own memory.
Tensor allocate_from_pool(long size, at::TensorOptions options);

struct Options : c10d::Backend::Options {
  Options() : c10d::Backend::Options("tutti") {}
  // Only newer versions of PyTorch call it.
  virtual c10::intrusive_ptr<c10d::Backend::Options> clone() const { return c10::make_intrusive<Options>(*this); }
};

class Backend : public c10d::Backend {
 public:
  // It takes `comm` over.
  Backend(tutti_comm* comm, std::vector<uint64_t> global_ranks, Milliseconds timeout)
      : c10d::Backend(tutti_comm_rank(comm), tutti_comm_size(comm)), calls_{rank_, size_} {
    std::vector<Member> members;
    for (int rank = 0; rank < size_; ++rank) members.push_back({rank, global_ranks[rank]});
    group_ = std::make_shared<Group>(std::make_shared<Communicator>(comm, members), rank_, timeout);
    transfers_ = std::make_shared<StreamTransfers>(group_);
    options_->global_ranks_in_group = std::move(global_ranks), options_->timeout = timeout;
    close_at_exit(group_);
    init();
  }

  // Its last holder may have the GIL, which the calls that are under way may need.
  ~Backend() override {
    if (!group_->is_inherited() && group_->origin.comm->handle())
      error_of([&] {
        group_->origin.threads->submit([group = group_] { group->close(), group->origin.threads->finish({}); });
      });
  }

  const std::string getBackendName() const override { return "tutti"; }
  c10::intrusive_ptr<c10d::Backend::Options> getBackendOptions() override { return options_; }
  c10::intrusive_ptr<tutti_torch::Options> options() const { return options_; }
  const Communicator& communicator() const { return *group_->origin.comm; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return collectives_; }
  void setTimeout(Milliseconds timeout) override { options_->timeout = timeout, group_->set_timeout(timeout); }
  void eagerConnectSingleDevice(at::Device device) override {
    if (device.is_cuda()) group_->attach(device), is_bound_ = true;
  }

  c10d::ErrorType getError() override {
    try {
      return communicator().check(), c10d::ErrorType::SUCCESS;
    } catch (const Error& error) {
      return error.kind == TUTTI_TIMEOUT ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
    }
  }

  void shutdown() override { group_->close(), group_->origin.threads->finish(GRACE); }
  void abort() override { group_->abort(), shutdown(); }

  bool supportsTensorAlloc(c10::DeviceIndex device) override { return device >= 0; }
  Tensor allocateTensor(long size, at::TensorOptions options) override {
    return options.device().is_cuda() ? allocate_from_pool(size, options) : at::empty({size}, options);
  }

  bool supportsSplitting() const override { return true; }
  bool supportsShrinking() const override { return true; }

  // Only the members meet, since PyTorch calls this more often on those than on the others.
  c10::intrusive_ptr<c10d::Backend> split(const Store& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<c10d::Backend::Options>& options) override {
    std::vector<uint64_t> global_ranks;
    for (int rank : ranks) global_ranks.push_back(communicator().members[peer_of("ranks", rank)].global_rank);
    const auto own = std::find(ranks.begin(), ranks.end(), rank_);
    if (own == ranks.end()) return nullptr;
    const Milliseconds timeout = options ? options->timeout : options_->timeout;
    auto part = c10::make_intrusive<Backend>(meet(store, int(own - ranks.begin()), int(ranks.size()), timeout),
                                             global_ranks, timeout);
    return bound_like_this(part);
  }

  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int /*flags*/,
                                           const c10::intrusive_ptr<c10d::Backend::Options>&) override {
    const std::vector<int> without(excluded.begin(), excluded.end());
    tutti_comm* made = nullptr;
    communicator().call(tutti_comm_shrink, without.data(), int(without.size()), &made);
    std::vector<uint64_t> global_ranks;
    for (int rank = 0; rank < tutti_comm_size(made); ++rank)
      global_ranks.push_back(communicator().members[tutti_comm_parent_rank(made, rank)].global_rank);
    auto shrunk = c10::make_intrusive<Backend>(made, global_ranks, options_->timeout);
    shrunk->setTimeout(options_->timeout);
    // PyTorch has numbered the new group's ranks by itself.
    if (shrunk->getSize() + int(without.size()) != size_)
      throw Error(TUTTI_RANK_DIED, "only the global ranks ", c10::ArrayRef(global_ranks),
                  " are left; exclude all others");
    return bound_like_this(shrunk);
  }

  // Where it is, `batch_isend_irecv` returns one handle for all, as on NCCL. Otherwise it returns one for each, as on
  // Gloo.
  bool supportsCoalescing() const override { return cuda::has_started(); }

  void startCoalescing() override {
    std::lock_guard lock(batch_mutex_);
    batch_ = Batch{c10::make_intrusive<CoalescedWork>(group_->origin)};
  }

  WorkHandle endCoalescing() override {
    std::unique_lock lock(batch_mutex_);
    if (!batch_) throw Error(TUTTI_INVALID_USAGE, "no calls are being coalesced");
    const Batch batch = *std::exchange(batch_, std::nullopt);
    lock.unlock();
    Description call = {OpType::COALESCED, "tutti:coalesced"};
    for (const Transfer& transfer : batch.transfers)
      (transfer.sends ? call.inputs : call.outputs).push_back(transfer.tensor);
    if (!batch.transfers.empty()) batch.work->add(transfers_->exchange(call, batch.transfers), call.outputs);
    return batch.work;
  }

  WorkHandle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    require(options.rootTensor == 0, "`rootTensor` is ", options.rootTensor, "; a rank has one tensor");
    return run({OpType::BROADCAST, "tutti:broadcast", tensors, tensors},
               calls_.broadcast(only("tensors", tensors), options.rootRank), options);
  }

  WorkHandle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (only("tensors", tensors).is_sparse()) return allreduce_sparse(tensors, options);
    return run({OpType::ALLREDUCE, "tutti:all_reduce", tensors, tensors}, calls_.all_reduce(tensors, options.reduceOp),
               options);
  }

  // On a GPU it replaces memory that the current stream owns, so it runs there.
  WorkHandle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& given) override {
    c10d::AllreduceOptions options = given;
    options.asyncOp &= !only("tensors", tensors).is_cuda();
    return run({OpType::_ALLREDUCE_SPARSE, "tutti:sparse_all_reduce", tensors, tensors},
               calls_.all_reduce_sparse(only("tensors", tensors), options.reduceOp), options);
  }

  WorkHandle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return run({OpType::ALLREDUCE_COALESCED, "tutti:all_reduce", tensors, tensors},
               calls_.all_reduce(tensors, options.reduceOp), options);
  }

  WorkHandle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    require(options.rootTensor == 0, "`rootTensor` is ", options.rootTensor, "; a rank has one tensor");
    return run({OpType::REDUCE, "tutti:reduce", tensors, tensors},
               calls_.reduce(only("tensors", tensors), options.rootRank, options.reduceOp), options);
  }

  WorkHandle allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    const Tensors& shards = only("outputs", outputs);
    return run({OpType::ALLGATHER, "tutti:all_gather", inputs, shards},
               calls_.all_gather(shards, only("inputs", inputs)), options);
  }

  WorkHandle allgather_coalesced(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    Tensors all;
    for (const Tensors& of_rank : outputs) all.insert(all.end(), of_rank.begin(), of_rank.end());
    return run({OpType::ALLGATHER_COALESCED, "tutti:all_gather", inputs, all},
               calls_.all_gather_coalesced(outputs, inputs), options);
  }

  WorkHandle _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    return run({OpType::_ALLGATHER_BASE, "tutti:all_gather", {input}, {output}},
               calls_.all_gather_single({output}, {input}), options);
  }

  WorkHandle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& options) override {
    return run({OpType::COALESCED, "tutti:all_gather", inputs, outputs}, calls_.all_gather_single(outputs, inputs),
               options);
  }

  WorkHandle reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override {
    const Tensors& shards = only("inputs", inputs);
    return run({OpType::REDUCE_SCATTER, "tutti:reduce_scatter", shards, outputs},
               calls_.reduce_scatter(only("outputs", outputs), shards, options.reduceOp), options);
  }

  WorkHandle _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    return run({OpType::_REDUCE_SCATTER_BASE, "tutti:reduce_scatter", {input}, {output}},
               calls_.reduce_scatter_single({output}, {input}, options.reduceOp), options);
  }

  WorkHandle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                             const c10d::ReduceScatterOptions& options) override {
    return run({OpType::COALESCED, "tutti:reduce_scatter", inputs, outputs},
               calls_.reduce_scatter_single(outputs, inputs, options.reduceOp), options);
  }

  WorkHandle gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const Tensors shards = roots_list("outputs", outputs, options.rootRank);
    return run({OpType::GATHER, "tutti:gather", inputs, shards},
               calls_.gather(shards, only("inputs", inputs), options.rootRank), options);
  }

  // Only newer versions of PyTorch have it.
  virtual WorkHandle gather_single(Tensor& output, Tensor& input, const c10d::GatherOptions& options) {
    return run({OpType::GATHER, "tutti:gather", {input}, {output}},
               calls_.gather_single(output, input, options.rootRank), options);
  }

  WorkHandle scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    const Tensors shards = roots_list("inputs", inputs, options.rootRank);
    return run({OpType::SCATTER, "tutti:scatter", shards, outputs},
               calls_.scatter(only("outputs", outputs), shards, options.rootRank), options);
  }

  WorkHandle alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_splits,
                           std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) override {
    return run({OpType::ALLTOALL_BASE, "tutti:all_to_all", {input}, {output}},
               calls_.all_to_all_single(output, input, output_splits, input_splits), options);
  }

  WorkHandle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return run({OpType::ALLTOALL, "tutti:all_to_all", inputs, outputs}, calls_.all_to_all(outputs, inputs), options);
  }

  // Once the group has had collectives on CUDA tensors, it also waits for those and for the current stream, as NCCL's
  // does.
  WorkHandle barrier(const c10d::BarrierOptions& options) override {
    tutti_request* on_stream = nullptr;
    if (const auto device = group_->device()) {
      auto enqueue = [&](const Communicator& comm, tutti_stream stream) {
        comm.call(tutti_barrier, stream, &on_stream);
      };
      group_->on_gpu({OpType::BARRIER, nullptr}, enqueue, false, *device);
    }
    auto body = [on_stream](const Communicator& comm, tutti_stream host) mutable {
      comm.attempt([&] { return tutti_wait(&on_stream, nullptr); });
      comm.call(tutti_barrier, host, nullptr);
    };
    return run({OpType::BARRIER, "tutti:barrier"}, body, options);
  }

  // Any barrier names all the ranks that have not come.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    barrier(options)->wait();
  }

  WorkHandle send(Tensors& tensors, int peer, int tag) override {
    return transfer({OpType::SEND, "tutti:send", tensors, {}}, {only("tensors", tensors), true, peer_of("dst", peer)},
                    tag);
  }

  WorkHandle recv(Tensors& tensors, int peer, int tag) override {
    return transfer({OpType::RECV, "tutti:recv", tensors, tensors},
                    {only("tensors", tensors), false, peer_of("src", peer)}, tag);
  }

  WorkHandle recvAnysource(Tensors& tensors, int tag) override {
    const Description call = {OpType::RECVANYSOURCE, "tutti:recvAnySource", tensors, tensors};
    const Tensor tensor = dense("tensor", only("tensors", tensors));
    if (!tensor.is_cuda() || tag != 0) return transfer(call, {tensor, false, TUTTI_ANY_SOURCE}, tag);
    // It must not follow what the caller enqueues before it waits, such as a send that the sender waits for.
    auto posted = std::make_shared<cuda::Event>(tensor.device());
    posted->record(cuda::current_stream(tensor.device()));
    auto post = [self = c10::intrusive_ptr<Backend>::reclaim_copy(this), tensor, posted](int source) {
      return self->on_stream({OpType::RECV, nullptr, {}, {tensor}}, {tensor, false, source}, posted.get());
    };
    return noted(c10::make_intrusive<AnySourceReceive>(group_->origin, call, transfers_, post), tensors);
  }

 private:
  // The calls since `startCoalescing`. Transfers on a stream wait for its end.
  struct Batch {
    c10::intrusive_ptr<CoalescedWork> work;
    std::vector<Transfer> transfers;
  };

  int peer_of(const char* name, int peer) const {
    require(0 <= peer && peer < size_, "`", name, "` is ", peer, ", but the group's ranks are 0 to ", size_ - 1);
    return peer;
  }

  Tensors roots_list(const char* name, const Lists& lists, int64_t root) const {
    if (rank_ == calls_.root_of(root)) return only(name, lists);
    require(lists.empty() || only(name, lists).empty(), "only the root has `", name, "`");
    return {};
  }

  c10::intrusive_ptr<Backend> bound_like_this(c10::intrusive_ptr<Backend> other) const {
    if (is_bound_) other->eagerConnectSingleDevice(*group_->device());
    return other;
  }

  c10::intrusive_ptr<Work> noted(c10::intrusive_ptr<Work> work, const Tensors& outputs) {
    std::lock_guard lock(batch_mutex_);
    if (batch_) batch_->work->add(work, outputs);
    return work;
  }

  template <class CallOptions>
  WorkHandle run(Description call, Body body, const CallOptions& options) {
    call.number = ++collectives_;
    const Tensors& tensors = call.inputs.empty() ? call.outputs : call.inputs;
    if (!tensors.empty() && tensors[0].is_cuda())
      return noted(group_->on_gpu(call, body, options.asyncOp, tensors[0].device()), call.outputs);
    return noted(group_->on_host(call, std::move(body), options.asyncOp, options.timeout), call.outputs);
  }

  WorkHandle transfer(const Description& call, const Transfer& transfer, int tag) {
    const Tensor& tensor = dense("tensor", transfer.tensor);
    tag &= INT32_MAX;
    require(tag != ANNOUNCEMENT_TAG && tag != OFFER_TAG, "the tag ", tag, " is Tutti's own");
    // A graph cannot match tags, so there they are ignored, as they are by NCCL.
    if (tensor.is_cuda() && transfer.peer != TUTTI_ANY_SOURCE && (tag == 0 || cuda::is_capturing(tensor.device()))) {
      std::unique_lock lock(batch_mutex_);
      if (batch_) return batch_->transfers.push_back(transfer), batch_->work;
      lock.unlock();
      if (transfer.peer != rank_) return on_stream(call, transfer);
    }
    at::AutoDispatchBelowADInplaceOrView beneath_autograd;
    const bool is_staged = tensor.is_cuda() && !transfer.sends;
    const Tensor on_host = is_staged ? at::empty(tensor.sizes(), tensor.options().device(at::kCPU)) : tensor.cpu();
    auto request = group_->post(on_host, transfer.sends, transfer.peer, tag);
    return noted(c10::make_intrusive<HostTransfer>(group_->origin, call, request, is_staged ? on_host : Tensor()),
                 call.outputs);
  }

  // As on NCCL, a group that is bound to its GPU needs no communicators of pairs, and runs its transfers in order.
  c10::intrusive_ptr<Work> on_stream(const Description& call, const Transfer& transfer,
                                     const cuda::Event* after = nullptr) {
    if (!is_bound_) return transfers_->between_pair(call, transfer, after);
    if (after) after->block(cuda::current_stream(transfer.tensor.device()));
    return transfers_->exchange(call, {transfer});
  }

  const Collectives calls_;
  const c10::intrusive_ptr<tutti_torch::Options> options_ = c10::make_intrusive<tutti_torch::Options>();
  std::shared_ptr<Group> group_;
  std::shared_ptr<StreamTransfers> transfers_;
  std::atomic<uint64_t> collectives_ = 0;
  // PyTorch forgets its own note of that in a split or a shrink.
  std::atomic<bool> is_bound_ = false;
  std::mutex batch_mutex_;
  std::optional<Batch> batch_;
};

}  // namespace tutti_torch
