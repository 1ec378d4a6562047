// PyTorch's collectives as calls of the C API. Each function checks its arguments at once, and returns what to run.
#pragma once
#include <numeric>

#include "group.hpp"

namespace tutti_torch {

// A group's size, and the caller's place in it.
struct Collectives {
  int rank, size;

  int root_of(int64_t root) const {
    require(0 <= root && root < size, "`root` is ", root, ", but the group's ranks are 0 to ", size - 1);
    return int(root);
  }

  // Gives `calls` the buffers of a call, and writes their copies back.
  template <class Calls>
  static Body with_buffers(Calls calls) {
    return [calls = std::move(calls)](const Communicator& comm, tutti_stream stream) {
      Buffers buffers;
      calls(comm, stream, buffers);
      buffers.write_back();
    };
  }

  Body broadcast(const Tensor& tensor, int64_t root) const {
    return with_buffers(
        [tensor = dense("tensor", tensor), root = root_of(root), rank = rank](auto& comm, auto stream, auto& buffers) {
          const Elements elements(tensor);
          void* data = rank == root ? const_cast<void*>(buffers.input(tensor)) : buffers.output(tensor);
          comm.call(tutti_broadcast, data, data, elements.count(tensor), elements.type, root, stream, nullptr);
        });
  }

  // Each tensor is reduced once, even if several are the same memory.
  Body all_reduce(const Tensors& tensors, const c10d::ReduceOp& op) const {
    require(!tensors.empty(), "`tensors` is empty");
    for (const Tensor& tensor : tensors) {
      require(dense("tensor", tensor).device() == tensors[0].device(), "the tensors are on different devices");
      require_reducible(tensor, op);
    }
    return with_buffers([tensors, op](auto& comm, auto stream, auto& buffers) {
      c10::SmallVector<void*, 1> places;
      for (const Tensor& tensor : tensors) {
        auto overlaps = [&](const Tensor& other) { return may_overlap(tensor, other); };
        places.push_back(buffers.in_place(tensor, std::any_of(tensors.data(), &tensor, overlaps)));
      }
      for (size_t at = 0; at < tensors.size(); ++at) {
        const Elements elements(tensors[at]);
        const Operator how(op, tensors[at]);
        comm.call(tutti_all_reduce, places[at], places[at], elements.count(tensors[at]), elements.type, how.handle(),
                  stream, nullptr);
      }
    });
  }

  // It reduces the rows that any rank has as one dense tensor, so the bits are those of a dense call.
  Body all_reduce_sparse(const Tensor& tensor, const c10d::ReduceOp& op) const {
    require_reducible(tensor, op);
    return [*this, tensor, op](const Communicator& comm, tutti_stream stream) {
      const Tensor own = tensor.coalesce(), indices = own._indices(), values = own._values();
      const Tensor count = at::full({1}, own._nnz(), indices.options()), counts = at::empty({size}, indices.options());
      all_gather_single({counts}, {count})(comm, stream);
      const Tensor on_host = counts.cpu(),
                   all = at::empty({on_host.sum().item<int64_t>(), own.sparse_dim()}, indices.options());
      all_gather(all.split_with_sizes({on_host.const_data_ptr<int64_t>(), size_t(size)}), indices.t())(comm, stream);

      auto sparse = [](const Tensor& rows, const Tensor& values, at::IntArrayRef sizes) {
        return at::_sparse_coo_tensor_unsafe(rows, values, sizes, values.options().layout(at::kSparse)).coalesce();
      };
      const Tensor rows =
          sparse(all.t(), at::zeros({all.size(0)}, indices.options()), own.sizes().slice(0, own.sparse_dim()))
              ._indices();
      auto shape = values.sizes().vec();
      shape[0] = rows.size(1);
      Tensor padded =
          sparse(at::cat({rows, indices}, 1), at::cat({at::zeros(shape, values.options()), values}), own.sizes());
      all_reduce({padded._values()}, op)(comm, stream);
      tensor.copy_(padded);
    };
  }

  Body reduce(const Tensor& tensor, int64_t root, const c10d::ReduceOp& op) const {
    require_reducible(dense("tensor", tensor), op);
    return with_buffers([tensor, op, root = root_of(root), rank = rank](auto& comm, auto stream, auto& buffers) {
      const Elements elements(tensor);
      void* output = rank == root ? buffers.in_place(tensor) : nullptr;
      const void* input = rank == root ? output : buffers.input(tensor);
      comm.call(tutti_reduce, input, output, elements.count(tensor), elements.type, Operator(op, tensor).handle(), root,
                stream, nullptr);
    });
  }

  Body all_gather(const Tensors& shards, const Tensor& input) const {
    require_shards("tensor_list", shards, size, dense("tensor", input));
    require_like("tensor", input, input, shards[rank].numel());
    return with_buffers([shards, input](auto& comm, auto stream, auto& buffers) {
      const void* own = buffers.input(input);
      const Shards all = buffers.outputs(shards, {input});
      comm.call(tutti_all_gather_v, own, all.start, all.counts.data(), all.offsets.data(), Elements(input).type, stream,
                nullptr);
    });
  }

  // `outputs` has a list for each rank.
  Body all_gather_coalesced(const std::vector<Tensors>& outputs, const Tensors& inputs) const {
    require(!inputs.empty(), "`input_tensor_list` is empty");
    std::vector<Tensors> of_inputs(inputs.size());
    for (const Tensors& of_rank : outputs) {
      require(of_rank.size() == inputs.size(), "each of `output_tensor_lists` needs ", inputs.size(),
              " tensors, one for each input");
      for (size_t at = 0; at < inputs.size(); ++at) of_inputs[at].push_back(of_rank[at]);
    }
    std::vector<Body> bodies;
    for (size_t at = 0; at < inputs.size(); ++at) bodies.push_back(all_gather(of_inputs[at], inputs[at]));
    return [bodies](const Communicator& comm, tutti_stream stream) {
      for (const Body& body : bodies) body(comm, stream);
    };
  }

  Body all_gather_single(const Tensors& outputs, const Tensors& inputs) const {
    require_pairs("output", outputs, "input", inputs);
    return with_buffers([outputs, inputs](auto& comm, auto stream, auto& buffers) {
      for (size_t at = 0; at < inputs.size(); ++at) {
        const Elements elements(inputs[at]);
        comm.call(tutti_all_gather, buffers.input(inputs[at]), buffers.output(outputs[at]), elements.count(inputs[at]),
                  elements.type, stream, nullptr);
      }
    });
  }

  // Each shard is reduced where it lies.
  Body reduce_scatter(const Tensor& output, const Tensors& shards, const c10d::ReduceOp& op) const {
    require_shards("input_list", shards, size, dense("output", output));
    require_like("output", output, output, shards[rank].numel());
    require_reducible(output, op);
    return with_buffers([output, shards, op, rank = rank](auto& comm, auto stream, auto& buffers) {
      const Elements elements(output);
      const Operator how(op, output);
      auto overlaps = [&](const Tensor& shard) { return may_overlap(output, shard); };
      void* result = buffers.output(output, std::any_of(shards.begin(), shards.end(), overlaps));
      for (int root = 0; root < int(shards.size()); ++root)
        comm.call(tutti_reduce, buffers.input(shards[root]), root == rank ? result : nullptr,
                  elements.count(shards[root]), elements.type, how.handle(), root, stream, nullptr);
    });
  }

  Body reduce_scatter_single(const Tensors& outputs, const Tensors& inputs, const c10d::ReduceOp& op) const {
    require_pairs("input", inputs, "output", outputs);
    for (const Tensor& output : outputs) require_reducible(output, op);
    return with_buffers([outputs, inputs, op](auto& comm, auto stream, auto& buffers) {
      for (size_t at = 0; at < inputs.size(); ++at) {
        const Elements elements(outputs[at]);
        comm.call(tutti_reduce_scatter, buffers.input(inputs[at]), buffers.output(outputs[at]),
                  elements.count(outputs[at]), elements.type, Operator(op, outputs[at]).handle(), stream, nullptr);
      }
    });
  }

  Body gather(const Tensors& shards, const Tensor& input, int64_t root) const {
    dense("tensor", input);
    if (rank == root_of(root)) require_shards("gather_list", shards, size, input, input.numel());
    return with_buffers([shards, input, root = int(root)](auto& comm, auto stream, auto& buffers) {
      const Elements elements(input);
      const void* own = buffers.input(input);
      const Shards all = buffers.outputs(shards, {input});
      comm.call(tutti_gather_v, own, elements.count(input), all.start, all.counts.data(), all.offsets.data(),
                elements.type, root, stream, nullptr);
    });
  }

  Body gather_single(const Tensor& output, const Tensor& input, int64_t root) const {
    dense("input", input);
    if (rank == root_of(root)) require_like("output", output, input, size * input.numel());
    return with_buffers([output, input, root = int(root), rank = rank](auto& comm, auto stream, auto& buffers) {
      const Elements elements(input);
      comm.call(tutti_gather, buffers.input(input), rank == root ? buffers.output(output) : nullptr,
                elements.count(input), elements.type, root, stream, nullptr);
    });
  }

  Body scatter(const Tensor& output, const Tensors& shards, int64_t root) const {
    dense("tensor", output);
    if (rank == root_of(root)) require_shards("scatter_list", shards, size, output, output.numel());
    return with_buffers([output, shards, root = int(root)](auto& comm, auto stream, auto& buffers) {
      const Elements elements(output);
      const Shards all = buffers.inputs(shards), own = buffers.outputs({output}, shards);
      comm.call(tutti_scatter_v, all.start, all.counts.data(), all.offsets.data(), own.start, elements.count(output),
                elements.type, root, stream, nullptr);
    });
  }

  Body all_to_all(const Tensors& outputs, const Tensors& inputs) const {
    require(!inputs.empty(), "`input_tensor_list` is empty");
    require_shards("input_tensor_list", inputs, size, inputs[0]);
    require_shards("output_tensor_list", outputs, size, inputs[0]);
    return with_buffers([outputs, inputs](auto& comm, auto stream, auto& buffers) {
      const Shards sent = buffers.inputs(inputs), received = buffers.outputs(outputs, inputs);
      comm.call(tutti_all_to_all_v, sent.start, sent.counts.data(), sent.offsets.data(), received.start,
                received.counts.data(), received.offsets.data(), Elements(inputs[0]).type, stream, nullptr);
    });
  }

  // The splits count rows of the first dimension. Without any, all shards are alike.
  Body all_to_all_single(const Tensor& output, const Tensor& input, const std::vector<int64_t>& output_splits,
                         const std::vector<int64_t>& input_splits) const {
    const bool is_even = output_splits.empty() && input_splits.empty();
    require_like("output", output, dense("input", input), is_even ? input.numel() : -1);
    auto sent = counts_of("input", input, input_splits), received = counts_of("output", output, output_splits);
    return with_buffers([=](auto& comm, auto stream, auto& buffers) {
      const tutti_type type = Elements(input).type;
      const void* from = buffers.input(input);
      void* to = buffers.output(output, may_overlap(input, output));
      if (is_even) comm.call(tutti_all_to_all, from, to, sent[0], type, stream, nullptr);
      else
        comm.call(tutti_all_to_all_v, from, sent.data(), nullptr, to, received.data(), nullptr, type, stream, nullptr);
    });
  }

 private:
  // Each of `wholes` has a shard for every rank, like the one of `shards` in its place.
  void require_pairs(const char* name, const Tensors& wholes, const char* shard_name, const Tensors& shards) const {
    require(!shards.empty() && wholes.size() == shards.size(), "there are ", wholes.size(), " of `", name, "` and ",
            shards.size(), " of `", shard_name, "`");
    for (size_t at = 0; at < shards.size(); ++at) {
      require(dense(shard_name, shards[at]).device() == shards[0].device(), "the tensors are on different devices");
      require_like(name, wholes[at], shards[at], size * shards[at].numel());
    }
  }

  std::vector<size_t> counts_of(const char* name, const Tensor& tensor, const std::vector<int64_t>& splits) const {
    const size_t count = Elements(tensor).count(tensor);
    const int64_t rows = tensor.dim() ? tensor.size(0) : 1;
    if (splits.empty()) {
      require(tensor.numel() % size == 0, "`", name, "` has ", tensor.numel(), " elements, which ", size,
              " ranks cannot share evenly");
      return std::vector<size_t>(size, count / size);
    }
    auto is_in_range = [&](int64_t split) { return 0 <= split && split <= rows; };
    require(splits.size() == size_t(size) && std::all_of(splits.begin(), splits.end(), is_in_range) &&
                std::accumulate(splits.begin(), splits.end(), int64_t(0)) == rows,
            "`", name, "_split_sizes` is ", at::IntArrayRef(splits), ", but must share ", rows, " rows among ", size,
            " ranks");
    std::vector<size_t> counts;
    for (int64_t split : splits) counts.push_back(split ? count / rows * split : 0);
    return counts;
  }
};

}  // namespace tutti_torch
