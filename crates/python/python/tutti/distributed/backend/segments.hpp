// Registers the segments of PyTorch's allocator as they come and go, so that large calls on its tensors go direct.
//
// A peer cannot let go of memory from `cudaMalloc` while its kernel waits for us. PyTorch frees its cache when it is
// short of memory, and would then not get that back. So such segments are registered only at the user's word.
#pragma once
#ifdef TUTTI_HAS_CUDA_HEADERS
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/env.h>

#include <mutex>

#include "tutti.h"

namespace tutti_torch {

class Segments {
 public:
  // From the first call on, for all GPUs and groups.
  static void follow() {
    // The allocator calls it until the process ends.
    [[maybe_unused]] static const auto* all = new Segments;
  }

 private:
  Segments() {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    if (allocator::name() != "native") return;
    allocator::attachAllocatorTraceTracker([this](const auto& event) { note(event); });
    // `note` runs under the allocator's lock, so ours cannot be held around a snapshot.
    for (;;) {
      const uint64_t before = releases_;
      const auto present = allocator::snapshot().segments;
      std::lock_guard lock(mutex_);
      if (releases_ != before) continue;
      for (const auto& segment : present)
        if (segment.is_expandable || takes_all_)
          tutti_segment_register(segment.device, reinterpret_cast<void*>(segment.address), segment.total_size);
      return;
    }
  }

  template <class Event>
  void note(const Event& event) {
    void* start = reinterpret_cast<void*>(event.addr_);
    if (event.action_ == Event::SEGMENT_MAP || (event.action_ == Event::SEGMENT_ALLOC && takes_all_))
      tutti_segment_register(event.device_, start, event.size_);
    if (event.action_ == Event::SEGMENT_UNMAP || (event.action_ == Event::SEGMENT_FREE && takes_all_)) {
      std::lock_guard lock(mutex_);
      ++releases_;
      tutti_segment_deregister(event.device_, start, event.size_);
    }
  }

  const bool takes_all_ = c10::utils::check_env("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") == true;
  std::mutex mutex_;
  std::atomic<uint64_t> releases_ = 0;
};

}  // namespace tutti_torch
#else
namespace tutti_torch {

struct Segments {
  static void follow() {}
};

}  // namespace tutti_torch
#endif
