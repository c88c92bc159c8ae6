#include "kernels/rows.h"

#include "kernels/kernels.h"
#include "simd/elements.h"

static void convert(qv_dtype source_dtype, const void *source, int64_t count,
                    qv_dtype destination_dtype, void *destination) {
    for (int64_t i = 0; i < count; i += QV_LANES) {
        const vf values = vf_load_as(source_dtype, source, i, count - i);
        vf_store_as(destination_dtype, destination, i, count - i, values);
    }
}

static void accumulate(qv_dtype dtype, const void *values, int64_t count, float *sums) {
    for (int64_t i = 0; i < count; i += QV_LANES) {
        const vf sum =
            vf_load_as(QV_F32, sums, i, count - i) + vf_load_as(dtype, values, i, count - i);
        vf_store_as(QV_F32, sums, i, count - i, sum);
    }
}

static void scale_integers(qv_dtype integer_dtype, const void *integers, int64_t count,
                           float factor, qv_dtype dtype, void *values) {
    for (int64_t i = 0; i < count; i += QV_LANES) {
        const vi whole = integer_dtype == QV_I8 ? vi_load_as(QV_I8, integers, i, count - i)
                                                : vi_load_as(QV_I32, integers, i, count - i);
        vf_store_as(dtype, values, i, count - i, vf_from_int(whole) * factor);
    }
}

const qv_row_kernels QV_TIERED(qv_row_kernels) = {convert, accumulate, scale_integers};
