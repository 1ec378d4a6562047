//! Fast, reproducible collective communication for GPUs and CPUs.
