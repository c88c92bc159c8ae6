// One read of a matrix gives the codes and scales of its turned rows.
#include "kernels/int8/row_teams.cuh"
#include "kernels/rotated/spans.cuh"

namespace {

constexpr int MAX_THREADS = QV_HELD_SPANS * WARP;

DEVICE void begin(const qv_rotated_quantization &job) {
    begin_quantizing(job.ahead);
    for (int i = threadIdx.x; job.arrivals && blockIdx.x == 0 && i < QV_ARRIVALS; i += blockDim.x)
        job.arrivals[i] = 0;
}

// A team has a warp for each span, and keeps a row in registers while it fetches its next one.
template <class T, bool NORMALIZES>
__global__ void __launch_bounds__(MAX_THREADS)
    quantize_held_rows(const __grid_constant__ qv_rotated_quantization job, int threads) {
    __shared__ Summary summaries[2][QV_HELD_SPANS]; // in turns, which spares a second barrier
    const RowTeam team(threads);
    const int columns = int(job.columns), column = team.thread * PIECE, stride = team.row_stride();
    int64_t row = team.first_row();
    const T *x = static_cast<const T *>(job.x) + row * columns + column;
    if constexpr (NORMALIZES) prefetch_gains(job.norm, columns);
    begin(job);
    Pack<T, PIECE> next = load_pack<T, PIECE>(x, row < job.rows && column < columns, true);
    const Piece gains = NORMALIZES ? load_gains(job.norm, column, columns, true) : Piece{};
#pragma unroll 1
    for (int turn = 0; row < job.rows; row += stride, turn ^= 1) {
        Piece piece = to_floats(next);
        x += int64_t(stride) * columns;
        if (row + stride < job.rows && column < columns) next = load_pack<T, PIECE>(x);
        if (team.thread == 0 && row + 2 * stride < job.rows)
            prefetch_to_l2(x + int64_t(stride) * columns, columns * sizeof(T));
        const float squares = NORMALIZES ? apply_gains(piece, gains) : 0.0f;
        const int place = turn_piece<true>(piece, column, columns);
        const Summary span = Summary{largest_magnitude(piece), squares}.over_warp(NORMALIZES);
        if (threadIdx.x % WARP == 0) summaries[turn][threadIdx.x / WARP] = span;
        team.sync();
        const Summary whole =
            over_spans(summaries[turn] + team.first_warp(), team.warps(), NORMALIZES);
        if (team.thread == 0) job.scales[row] = stored_scale(whole, job.norm, columns);
        store_pack(job.codes + row * job.pitch + place,
                   piece_codes(piece.values, codes_per_unit(scale_from(whole.largest))),
                   columns - column, true);
    }
}

// Any length and alignment: a row is turned twice, the second time from cache.
template <bool WHOLE>
__global__ void __launch_bounds__(MAX_THREADS)
    quantize_any_rows(const __grid_constant__ qv_rotated_quantization job) {
    __shared__ Summary summaries[QV_HELD_SPANS];
    const int64_t columns = job.columns;
    begin(job);
    for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
        Summary found = {};
#pragma unroll 1
        for (int pass = 0; pass < 2; pass++) {
            for (int64_t start = 0; start < columns; start += blockDim.x * PIECE) {
                const int64_t column = start + threadIdx.x * PIECE;
                Piece piece =
                    load_piece(job.x, job.dtype, row * columns + column, columns - column, WHOLE);
                const float squares =
                    job.norm.gain ? apply_gains(piece, load_gains(job.norm, column, columns, WHOLE))
                                  : 0.0f;
                const int64_t place = turn_piece<WHOLE>(piece, column, columns);
                if (pass == 0) {
                    found = {max(found.largest, largest_magnitude(piece)), found.squares + squares};
                } else {
                    store_pack(job.codes + row * job.pitch + place,
                               piece_codes(piece.values, codes_per_unit(scale_from(found.largest))),
                               columns - place, WHOLE);
                }
            }
            if (pass == 0) {
                found = found.over_warp(true);
                if (threadIdx.x % WARP == 0) summaries[threadIdx.x / WARP] = found;
            }
            __syncthreads();
            if (pass == 0) found = over_spans(summaries, blockDim.x / WARP, true);
        }
        if (threadIdx.x == 0) job.scales[row] = stored_scale(found, job.norm, columns);
    }
}

} // namespace

QV_LAUNCHER qv_launch_quantize_rotated(const qv_gpu *gpu, const qv_rotated_quantization *job) {
    const int64_t spans = max64(ceil_div(job->columns, SPAN), 1);
    const int threads = int(min64(spans * WARP, MAX_THREADS));
    const bool whole = pieces_are_whole(job->columns, job->codes, job->pitch) &&
                       is_aligned(job->x, 16) && is_aligned(job->norm.gain, 16);
    if (!whole || spans > QV_HELD_SPANS || job->columns == 0) {
        return launch(gpu, {strided_grid(job->rows), threads, 0, true},
                      whole ? quantize_any_rows<true> : quantize_any_rows<false>, *job);
    }
    return with_float_type(job->dtype, [&](auto type) {
        using T = decltype(type);
        return launch(gpu, teams_launch(gpu, job->rows, threads),
                      job->norm.gain ? quantize_held_rows<T, true> : quantize_held_rows<T, false>,
                      *job, threads);
    });
}
