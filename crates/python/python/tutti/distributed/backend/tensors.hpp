// Tensors as the C API's buffers, types and operators.
#pragma once
#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "cuda.hpp"

namespace tutti_torch {

using at::Tensor;
using Tensors = std::vector<Tensor>;

// What a tensor's elements travel as.
struct Elements {
  tutti_type type = TUTTI_UINT8;
  // The bytes of that type.
  size_t size = 1;
  // Otherwise they can only be copied.
  bool are_numbers = true;

  explicit Elements(const Tensor& tensor) {
    const at::ScalarType real = c10::toRealValueType(tensor.scalar_type());
    switch (real) {
      case at::kChar: type = TUTTI_INT8; break;
      case at::kByte: type = TUTTI_UINT8; break;
      case at::kShort: type = TUTTI_INT16; break;
      case at::kUInt16: type = TUTTI_UINT16; break;
      case at::kInt: type = TUTTI_INT32; break;
      case at::kUInt32: type = TUTTI_UINT32; break;
      case at::kLong: type = TUTTI_INT64; break;
      case at::kUInt64: type = TUTTI_UINT64; break;
      case at::kHalf: type = TUTTI_FLOAT16; break;
      case at::kBFloat16: type = TUTTI_BFLOAT16; break;
      case at::kFloat: type = TUTTI_FLOAT32; break;
      case at::kDouble: type = TUTTI_FLOAT64; break;
      case at::kFloat8_e4m3fn: type = TUTTI_FLOAT8_E4M3; break;
      case at::kFloat8_e5m2: type = TUTTI_FLOAT8_E5M2; break;
      case at::kFloat8_e4m3fnuz: type = TUTTI_FLOAT8_E4M3_FNUZ; break;
      case at::kFloat8_e5m2fnuz: type = TUTTI_FLOAT8_E5M2_FNUZ; break;
      case at::kBool: type = TUTTI_BOOL; break;
      default: are_numbers = false;
    }
    if (are_numbers) size = c10::elementSize(real);
  }

  size_t count(const Tensor& tensor) const { return tensor.nbytes() / size; }
};

template <class... Words>
void require_type(bool holds, const Words&... words) {
  if (holds) return;
  Error error(TUTTI_INVALID_ARGUMENT, words...);
  error.is_of_type = true;
  throw error;
}

template <class Item>
const Item& only(const char* name, const std::vector<Item>& items) {
  require(items.size() == 1, "`", name, "` has ", items.size(), " entries; a rank has one device, so it passes one");
  return items[0];
}

inline const Tensor& dense(const char* name, const Tensor& tensor) {
  require(tensor.is_cpu() || tensor.is_cuda(), "`", name, "` is on the device ", tensor.device());
  require_type(!tensor.is_quantized(), "`", name, "` is quantized; pass its `int_repr()`");
  // FSDP frees the storage under its views.
  const bool has_memory = tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() &&
                          (tensor.numel() == 0 || tensor.storage().data());
  require_type(has_memory, "`", name, "` has no plain memory of its own; pass a dense, local tensor");
  return tensor;
}

// Checks that a tensor goes with another, and has `count` elements unless that is negative.
inline void require_like(const std::string& name, const Tensor& tensor, const Tensor& like, int64_t count = -1) {
  dense(name.c_str(), tensor);
  require_type(tensor.scalar_type() == like.scalar_type(), "`", name, "` has elements of ", tensor.scalar_type(),
               ", which do not go with ", like.scalar_type());
  require(tensor.device() == like.device(), "`", name, "` is on ", tensor.device(), ", and not on ", like.device());
  require(count < 0 || tensor.numel() == count, "`", name, "` has ", tensor.numel(), " elements, but needs ", count);
}

// The same for a list with a tensor for each rank.
inline void require_shards(const char* name, const Tensors& shards, int ranks, const Tensor& like, int64_t count = -1) {
  require(shards.size() == size_t(ranks), "`", name, "` has ", shards.size(), " tensors, but needs one for each of ",
          ranks, " ranks");
  for (size_t at = 0; at < shards.size(); ++at)
    require_like(name + ("[" + std::to_string(at) + "]"), shards[at], like, count);
}

// Whether the memory of two tensors may have a byte in common. One with gaps counts as filling its storage.
inline bool may_overlap(const Tensor& one, const Tensor& other) {
  auto bytes = [](const Tensor& tensor) {
    const bool is_whole = tensor.is_contiguous();
    const auto start = reinterpret_cast<uintptr_t>(is_whole ? tensor.const_data_ptr() : tensor.storage().data());
    return std::pair(start, start + (is_whole ? tensor.nbytes() : tensor.storage().nbytes()));
  };
  const auto first = bytes(one), second = bytes(other);
  return std::max(first.first, second.first) < std::min(first.second, second.second);
}

// A tensor for each rank, wherever each lies, as one buffer with gaps.
struct Shards {
  void* start = nullptr;
  std::vector<size_t> counts, offsets;
};

// The memory of one call. A tensor's own serves wherever it holds the values in order, and otherwise a copy does.
class Buffers {
 public:
  const void* input(const Tensor& tensor) {
    if (is_plain(tensor)) return tensor.const_data_ptr();
    return copies_.emplace_back(Tensor(), plain_copy(tensor)).second.const_data_ptr();
  }

  void* output(const Tensor& tensor, bool must_copy = false) {
    if (is_plain(tensor) && !must_copy) return tensor.data_ptr();
    return copies_.emplace_back(tensor, at::empty(tensor.sizes(), tensor.options())).second.data_ptr();
  }

  void* in_place(const Tensor& tensor, bool must_copy = false) {
    if (is_plain(tensor) && !must_copy) return tensor.data_ptr();
    return copies_.emplace_back(tensor, plain_copy(tensor)).second.data_ptr();
  }

  Shards inputs(const Tensors& shards) {
    return lay_out(shards, [&](size_t at) { return input(shards[at]); });
  }

  // A list may name one tensor twice, or an input too.
  Shards outputs(const Tensors& shards, const Tensors& inputs) {
    return lay_out(shards, [&](size_t at) {
      auto overlaps = [&](const Tensor& other) { return &other != &shards[at] && may_overlap(shards[at], other); };
      return output(shards[at], std::any_of(shards.begin(), shards.end(), overlaps) ||
                                    std::any_of(inputs.begin(), inputs.end(), overlaps));
    });
  }

  bool has_copies() const { return !copies_.empty(); }

  // Follows the call.
  void write_back() {
    at::AutoDispatchBelowADInplaceOrView beneath_autograd;
    for (auto& [tensor, copy] : std::exchange(copies_, {}))
      if (tensor.defined()) tensor.copy_(copy);
  }

 private:
  static bool is_plain(const Tensor& tensor) { return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg(); }

  static Tensor plain_copy(const Tensor& tensor) {
    at::AutoDispatchBelowADInplaceOrView beneath_autograd;
    return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
  }

  template <class Place>
  static Shards lay_out(const Tensors& shards, Place place) {
    Shards laid;
    uintptr_t lowest = UINTPTR_MAX;
    for (size_t at = 0; at < shards.size(); ++at) {
      laid.counts.push_back(Elements(shards[at]).count(shards[at]));
      laid.offsets.push_back(reinterpret_cast<uintptr_t>(place(at)));
      if (laid.counts[at]) lowest = std::min(lowest, laid.offsets[at]);
    }
    for (size_t at = 0; at < shards.size(); ++at) {
      const size_t size = Elements(shards[at]).size, bytes = laid.counts[at] ? laid.offsets[at] - lowest : 0;
      require(bytes % size == 0, "the tensor for rank ", at, " is not aligned to its elements");
      laid.offsets[at] = bytes / size;
    }
    if (lowest != UINTPTR_MAX) laid.start = reinterpret_cast<void*>(lowest);
    return laid;
  }

  // Each with the tensor that it is written back to, if any.
  std::vector<std::pair<Tensor, Tensor>> copies_;
};

inline void require_reducible(const Tensor& tensor, const c10d::ReduceOp& op) {
  using Op = c10d::ReduceOp;
  const bool is_sum = op.op_ == Op::SUM || op.op_ == Op::AVG || op.op_ == Op::PREMUL_SUM;
  const bool is_bitwise = op.op_ == Op::BAND || op.op_ == Op::BOR || op.op_ == Op::BXOR;
  require(op.op_ <= Op::PREMUL_SUM, "the operator is none of `ReduceOp`'s");
  require_type(Elements(tensor).are_numbers, "tensors of ", tensor.scalar_type(), " can only be copied");
  require_type(is_sum || !tensor.is_complex(), "complex numbers have only sums and averages");
  require_type(!is_bitwise || !tensor.is_floating_point(), "tensors of ", tensor.scalar_type(),
               " have no bitwise operators");
}

// An operator, for as long as a call on tensors like this one is being made.
class Operator {
 public:
  Operator(const c10d::ReduceOp& op, const Tensor& like) {
    if (op.op_ != c10d::ReduceOp::PREMUL_SUM) {
      const tutti_op all[] = {TUTTI_SUM, TUTTI_AVERAGE, TUTTI_PRODUCT, TUTTI_MIN,
                              TUTTI_MAX, TUTTI_AND,     TUTTI_OR,      TUTTI_XOR};
      handle_ = all[op.op_];
      return;
    }
    const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
    require(given, "a premultiplied sum needs its factor");
    const auto options = like.options().layout(at::kStrided).dtype(c10::toRealValueType(like.scalar_type()));
    factor_ = at::empty({1}, options);
    const Tensor& factor = given->tensor_factor;
    // Nothing else holds it while a side stream reads it.
    if (factor.defined() && factor.is_cuda()) factor.record_stream(cuda::current_stream(factor.device()));
    if (factor.defined()) factor_.copy_(factor.reshape({1}));
    else factor_.fill_(given->double_factor);
    tutti_op_create_premultiplied(factor_.const_data_ptr(), &handle_);
  }
  Operator(const Operator&) = delete;
  ~Operator() { tutti_op_destroy(handle_); }

  tutti_op handle() const { return handle_; }

 private:
  tutti_op handle_ = nullptr;
  Tensor factor_;
};

}  // namespace tutti_torch
