//! A serial reference for Tutti's results, for tests and benchmarks.
