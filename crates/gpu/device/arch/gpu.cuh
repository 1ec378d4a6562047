// The file of the GPU that is compiled for. Both offer the same names, which `nvidia.cuh` documents.
#pragma once
#ifdef __AMDGCN__
#include "arch/amdgcn.cuh"
#else
#include "arch/nvidia.cuh"
#endif
