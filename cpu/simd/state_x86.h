/* The primitives of kernels/state_codec.h on AVX2 and AVX-512. */
#ifndef QV_CPU_SIMD_STATE_X86_H
#define QV_CPU_SIMD_STATE_X86_H

#include "backend/code_book.h"
#include "simd/shorts_x86.h"

QV_INLINE vi vi_edge_steps(vf magnitude) {
    return (vi)vs_multiply_high((vs)magnitude, QV_EDGE_RATE) & QV_EXPONENT_BITS;
}

QV_INLINE vf vf_edge_factor(vi steps) {
    return vf_pick(vf_load(qv_edge_factors), steps >> 23);
}

QV_INLINE vf vf_keep_where_positive(vf non_negative, vf v) {
    return QV_BY_WIDTH((vf)_mm256_sign_epi32((__m256i)v, (__m256i)non_negative),
                       vf_keep(non_negative > 0.0f, v));
}

/* Codes past 255 become 255. */
QV_INLINE void qv_store_code_run(uint8_t *codes, const vi placed[QV_RUN_VECTORS]) {
    const vs low = vs_pack(placed[0], placed[1]);
#ifdef QV_SIMD_AVX512
    vs_store_bytes(codes, low);
#else
    const vs high = vs_pack(placed[2], placed[3]);
    const vf bytes = (vf)_mm256_packus_epi16((__m256i)low, (__m256i)high);
    vi_store(codes, (vi)vf_pick(bytes, (vi){0, 4, 1, 5, 2, 6, 3, 7}));
#endif
}

typedef struct qv_state_decoder {
    vf slopes, intercepts;
    bool is_signed;
} qv_state_decoder;

QV_INLINE qv_state_decoder qv_state_decoder_for(const qv_book_tables *tables, bool is_signed) {
    return (qv_state_decoder){vf_load(tables->slopes), vf_load(tables->intercepts), is_signed};
}

/* Computes the entries, which is faster than looking them up. 0 and those that give a block its
 * scale are exact, and the others right to a few units of their last place. */
QV_INLINE void qv_decode_run(qv_state_decoder book, const uint8_t *codes, float *entries) {
    QV_UNROLL
    for (int64_t i = 0; i < QV_CODE_RUN; i += QV_LANES) {
        const vi count = vi_load_u8(codes + i) + (book.is_signed ? -QV_SIGNED_ZERO_CODE : 1);
        const vf magnitude = book.is_signed ? vf_abs(vf_from_int(count)) : vf_from_int(count);
        const vi line = (vi)magnitude >> 23;
        vf entry = vf_fma(magnitude, vf_pick(book.slopes, line), vf_pick(book.intercepts, line));
        if (book.is_signed)
            entry = (vf)((vi)vf_keep_where_positive(magnitude, entry) | (count & INT32_MIN));
        vf_store(entries + i, entry);
    }
}

#endif
