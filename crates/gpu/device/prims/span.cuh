// Ranges of bytes, as in the planning crate.
#pragma once
#include "arch/gpu.cuh"

namespace tutti {

struct Span {
  u64 start, len;

  TUTTI_INLINE Span part(u64 offset, u64 most) const {
    offset = min(offset, len);
    return {start + offset, min(most, len - offset)};
  }
};

struct Spans {
  u64 stride, len, total;

  TUTTI_INLINE Span of(int owner) const { return Span{0, total}.part(owner * stride, len); }
};

}  // namespace tutti
