// A weight's transpose in the rotated format, for the int8 input gradient. A first pass finds the
// new scales and a second writes the codes; turning twice is quicker than keeping the floats.
#include "kernels/rotated/spans.cuh"

namespace {

// A tile is GROUP rows by THREADS columns. A thread takes a group along a row, then one down a
// column.
constexpr int GROUP = QV_ROTATION_GROUP, PIECES = GROUP / PIECE, THREADS = 2 * GROUP;
using Group = Pack<float, GROUP>;

// Turns a group that has `count` values, or more, before its row's end.
template <bool WHOLE>
DEVICE void turn_group(Group &group, int64_t count) {
#pragma unroll
    for (int i = 0; i < 3 * GROUP / 4; i++) {
        const int stride = 1 << i / (GROUP / 4) * 2, four = i % (GROUP / 4);
        const int first = four / stride * 4 * stride;
        if (WHOLE || first + 4 * stride <= count)
            qv_turn_four(group.values + first + four % stride, stride);
    }
}

template <bool WHOLE>
DEVICE Group decode_group(const qv_int8_layer &layer, int64_t row, int64_t column) {
    const int64_t count = row < layer.n ? layer.k - column : 0;
    const float scale = row < layer.n ? layer.scales[row] : 0.0f;
    Group group;
#pragma unroll
    for (int first = 0; first < GROUP; first += PIECE) {
        const Piece piece =
            decode_piece(layer.codes + row * layer.k + column + first, count - first, WHOLE, scale);
        memcpy(group.values + first, &piece, sizeof piece);
    }
    if (layer.rotated) turn_group<WHOLE>(group, count);
    return group;
}

DEVICE qv_rotated_transpose one_matrix(qv_rotated_transpose job, int64_t index) {
    job.layer.codes += index * job.layer.n * job.layer.k;
    job.layer.scales += index * job.layer.n;
    job.codes += index * job.layer.k * job.pitch;
    job.scales += index * job.layer.k;
    job.largest += index * job.layer.k;
    return job;
}

template <bool WRITES, bool WHOLE>
__global__ void __launch_bounds__(THREADS, WHOLE ? 5 : 2)
    transpose(const __grid_constant__ qv_rotated_transpose stack, unsigned tiles) {
    __shared__ union {
        alignas(16) float values[GROUP][THREADS + 4];
        Pack<int8_t, PIECE> codes[THREADS][PIECES + 1];
    } tile;
    const qv_rotated_transpose job = one_matrix(stack, blockIdx.x / tiles);
    const qv_int8_layer &layer = job.layer;
    const unsigned across = unsigned(ceil_div(layer.k, THREADS));
    const int64_t top = int64_t(blockIdx.x % tiles / across) * GROUP;
    const int64_t left = int64_t(blockIdx.x % across) * THREADS, new_row = left + threadIdx.x;
    const int line = threadIdx.x % GROUP, offset = threadIdx.x / GROUP * GROUP;
    let_next_kernel_start();
    wait_for_previous_kernel();
    const float scale = scale_from(WRITES && new_row < layer.k ? job.largest[new_row] : 0);
    Group group = decode_group<WHOLE>(layer, top + line, left + offset);
    store_pack(&tile.values[line][offset], group);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < GROUP; i++) group.values[i] = tile.values[i][threadIdx.x];
    turn_group<WHOLE>(group, layer.n - top);

    if constexpr (WRITES) {
        if (top == 0 && new_row < layer.k) job.scales[new_row] = scale;
        // Back through shared memory, so that neighbouring lanes store neighbouring codes.
        __syncthreads();
        const float per_unit = codes_per_unit(scale);
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            tile.codes[threadIdx.x][i] = piece_codes(group.values + i * PIECE, per_unit);
        __syncthreads();
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            const int row = (i * THREADS + threadIdx.x) / PIECES, piece = threadIdx.x % PIECES;
            const int64_t column = top + piece * PIECE;
            store_pack(job.codes + (left + row) * job.pitch + column, tile.codes[row][piece],
                       left + row < layer.k ? layer.n - column : 0, WHOLE);
        }
    } else if (new_row < layer.k) {
        atomicMax(job.largest + new_row, largest_magnitude(group));
    }
}

} // namespace

QV_LAUNCHER qv_launch_transpose_rotated(const qv_gpu *gpu, const qv_rotated_transpose *job) {
    const qv_int8_layer &layer = job->layer;
    const bool whole =
        pieces_are_whole(layer.k, layer.codes) && pieces_are_whole(layer.n, job->codes, job->pitch);
    const int64_t tiles = max64(ceil_div(layer.n, GROUP), 1) * ceil_div(layer.k, THREADS);
    const Launch shape{dim3(tiles * (1 + job->further)), THREADS, 0, true};
    QV_RETURN_ON_ERROR(launch(gpu, shape, whole ? transpose<false, true> : transpose<false, false>,
                              *job, unsigned(tiles)));
    return launch(gpu, shape, whole ? transpose<true, true> : transpose<true, false>, *job,
                  unsigned(tiles));
}
