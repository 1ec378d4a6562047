// Tells a conditional node whether to run its body: before the node, and at the end of a loop's body.

// It mirrors the type in graph.rs.
enum class Control : unsigned { If, While, Repeat };

// The driver supplies it, and NVRTC has no header that declares it.
extern "C" __device__ void cudaGraphSetConditional(unsigned long long condition, unsigned value);

extern "C" __global__ void tutti_decide(unsigned long long condition, Control control, bool is_first, const unsigned* value,
                                        unsigned* counter) {
  if (control == Control::Repeat) *counter = is_first ? *value : *counter - 1;
  cudaGraphSetConditional(condition, (control == Control::Repeat ? *counter : *value) != 0);
}
