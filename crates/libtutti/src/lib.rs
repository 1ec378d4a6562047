//! `libtutti.so`, which exports the C API. The Python module exports it too, for the backend for PyTorch.

use tutti_c_api as _;
