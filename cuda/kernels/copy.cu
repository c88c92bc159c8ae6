// Copies between any two layouts, converting float types.
#include "kernels/common/dtype.cuh"
#include "kernels/common/launch.cuh"
#include "kernels/dense.h"

namespace {

constexpr int THREADS = 256;

__device__ uint32_t load_bits(const char *address, int bytes) {
    if (bytes == 4 && is_aligned(address, 4)) return *reinterpret_cast<const uint32_t *>(address);
    if (bytes == 2 && is_aligned(address, 2)) return *reinterpret_cast<const uint16_t *>(address);
    uint32_t bits = 0;
    for (int i = 0; i < bytes; i++) bits |= uint32_t(uint8_t(address[i])) << 8 * i;
    return bits;
}

__device__ void store_bits(char *address, int bytes, uint32_t bits) {
    if (bytes == 4 && is_aligned(address, 4)) {
        *reinterpret_cast<uint32_t *>(address) = bits;
    } else if (bytes == 2 && is_aligned(address, 2)) {
        *reinterpret_cast<uint16_t *>(address) = uint16_t(bits);
    } else {
        for (int i = 0; i < bytes; i++) address[i] = char(bits >> 8 * i);
    }
}

__device__ uint32_t convert_bits(uint32_t bits, qv_dtype from, qv_dtype to) {
    if (from == to) return bits;
    const float value = from == QV_F16 ? to_float(__ushort_as_half(uint16_t(bits)))
                                       : __uint_as_float(from == QV_BF16 ? bits << 16 : bits);
    if (to == QV_F32) return __float_as_uint(value);
    return to == QV_F16 ? pack_pair<f16>(value, 0.0f) : pack_pair<bf16>(value, 0.0f);
}

__global__ void copy_strided(const __grid_constant__ qv_copy_args args, int64_t count) {
    const int source_bytes = dtype_bytes(args.source_dtype);
    const int destination_bytes = dtype_bytes(args.destination_dtype);
    for (int64_t element = grid_thread(); element < count; element += grid_threads()) {
        int64_t rest = element, from = 0, to = 0;
        for (int axis = args.rank - 1; axis >= 0; axis--) {
            const int64_t outer = axis == 0 ? 0 : rest / args.shape[axis];
            const int64_t index = rest - outer * args.shape[axis];
            from += index * args.source_strides[axis];
            to += index * args.destination_strides[axis];
            rest = outer;
        }
        const uint32_t bits =
            load_bits(static_cast<const char *>(args.source) + from * source_bytes, source_bytes);
        store_bits(static_cast<char *>(args.destination) + to * destination_bytes,
                   destination_bytes,
                   convert_bits(bits, args.source_dtype, args.destination_dtype));
    }
}

// Some columns of a matrix, as a block's layers that aren't joined move them. Sizes are in packs.
struct PackedRows {
    const uint4 *source;
    uint4 *destination;
    int64_t count, width, source_pitch, destination_pitch;
};

__global__ void copy_rows(const __grid_constant__ PackedRows rows) {
    wait_for_previous_kernel();
    for (int64_t pack = grid_thread(); pack < rows.count; pack += grid_threads()) {
        const int64_t row = pack / rows.width, column = pack - row * rows.width;
        rows.destination[row * rows.destination_pitch + column] =
            rows.source[row * rows.source_pitch + column];
    }
}

bool has_packed_rows(const qv_copy_args &args, int64_t pack) {
    return args.rank == 2 && args.source_dtype == args.destination_dtype &&
           args.source_strides[1] == 1 && args.destination_strides[1] == 1 &&
           (args.shape[1] | args.source_strides[0] | args.destination_strides[0]) % pack == 0 &&
           is_aligned(args.source, sizeof(uint4)) && is_aligned(args.destination, sizeof(uint4));
}

} // namespace

QV_LAUNCHER qv_launch_copy(const qv_gpu *gpu, const qv_copy_args *args) {
    int64_t count = 1;
    for (int axis = 0; axis < args->rank; axis++) count *= args->shape[axis];
    const bool plain = args->rank == 1 && args->source_dtype == args->destination_dtype &&
                       args->source_strides[0] == 1 && args->destination_strides[0] == 1;
    if (plain) {
        return cudaMemcpyAsync(args->destination, args->source,
                               count * dtype_bytes(args->source_dtype), cudaMemcpyDefault,
                               gpu->stream);
    }
    const int64_t pack = int64_t(sizeof(uint4)) / dtype_bytes(args->source_dtype);
    if (has_packed_rows(*args, pack)) {
        const PackedRows rows{static_cast<const uint4 *>(args->source),
                              static_cast<uint4 *>(args->destination),
                              count / pack,
                              args->shape[1] / pack,
                              args->source_strides[0] / pack,
                              args->destination_strides[0] / pack};
        return launch(gpu, {strided_grid(ceil_div(rows.count, THREADS)), THREADS, 0, true},
                      copy_rows, rows);
    }
    return launch(gpu, {strided_grid(ceil_div(count, THREADS)), THREADS}, copy_strided, *args,
                  count);
}
