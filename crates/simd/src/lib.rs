//! Tutti's reductions and copies on the CPU.
