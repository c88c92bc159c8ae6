// Finds out which of the build's targets the driver picked for this device.
#include "kernels/gpu.h"

namespace {
__global__ void probe() {}
} // namespace

QV_LAUNCHER qv_loaded_arch(int *arch) {
    cudaFuncAttributes attributes{};
    const cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
    *arch = attributes.ptxVersion;
    return error;
}
