/* A moment's values to and from codes, by the rounding of backend/state_rounding.h.
 *
 * Positions in the dynamic books come from their closed form. A magnitude is taken to its nearest
 * power of ten, the edge, above which a decade of n equal steps begins. With s = magnitude n / edge
 * - n, the position is n plus the least of three lines in s: those of the narrow steps below the
 * edge, of the gap across it, and of the wide steps above. A book's first and last gaps are off
 * that pattern. */
#ifndef QV_CPU_KERNELS_STATE_CODEC_H
#define QV_CPU_KERNELS_STATE_CODEC_H

#include "backend/state_rounding.h"
#include "simd/elements.h"

/* Codes are stored and decoded this many at a time. Every whole block is a multiple of it. */
enum { QV_CODE_RUN = 32, QV_RUN_VECTORS = QV_CODE_RUN / QV_LANES };

/* A magnitude's top 16 bits times this, over 65536, are those of a float whose exponent grows by 1
 * from each edge to the next. The exponent alone is n / 2^96, or n / 2^97 in the unsigned book. */
enum { QV_EDGE_RATE = 154 << 7, QV_EXPONENT_BITS = 0x7f800000 };

/* n / edge in that unit, by the exponent's low bits: for the edges 1e-6 to 1, and then 1e-7. */
static const float qv_edge_factors[16] = {
    2e6f * 0x1p-96f, 4e5f * 0x1p-96f, 8e4f * 0x1p-96f, 16e3f * 0x1p-96f,      3200 * 0x1p-96f,
    640 * 0x1p-96f,  128 * 0x1p-96f,  1e7f * 0x1p-96f, [15] = 1e7f * 0x1p-96f};

#if defined(QV_SIMD_AVX2) || defined(QV_SIMD_AVX512)
#include "simd/state_x86.h"
#else
QV_INLINE vi vi_edge_steps(vf magnitude) {
    return vi_dot_pairs((vi)magnitude >> 16, vi_splat(QV_EDGE_RATE)) & QV_EXPONENT_BITS;
}

QV_INLINE vf vf_edge_factor(vi steps) {
    return vf_gather(qv_edge_factors, steps >> 23 & 7);
}

QV_INLINE vf vf_keep_where_positive(vf non_negative, vf v) {
    return vf_keep(non_negative > 0.0f, v);
}

QV_INLINE void qv_store_code_run(uint8_t *codes, const vi placed[QV_RUN_VECTORS]) {
    QV_UNROLL
    for (int64_t i = 0; i < QV_RUN_VECTORS; i++)
        vi_store_8(codes + i * QV_LANES, vi_min(placed[i], vi_splat(255)));
}

typedef const float *qv_state_decoder;

QV_INLINE qv_state_decoder qv_state_decoder_for(const qv_book_tables *tables, bool is_signed) {
    (void)is_signed;
    return tables->values;
}

/* The entries move through integer registers, which leaves the vector units to the encoder. */
QV_INLINE void qv_decode_run(qv_state_decoder values, const uint8_t *codes, float *entries) {
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the first item is the low one");
    QV_UNROLL
    for (int i = 0; i < QV_CODE_RUN; i += 4) {
        uint32_t four;
        memcpy(&four, codes + i, sizeof four);
        const uint64_t low = qv_book_float_bits(values[four & 255]) |
                             (uint64_t)qv_book_float_bits(values[codes[i + 1]]) << 32;
        const uint64_t high = qv_book_float_bits(values[codes[i + 2]]) |
                              (uint64_t)qv_book_float_bits(values[four >> 24]) << 32;
        memcpy(entries + i, &low, sizeof low);
        memcpy(entries + i + 2, &high, sizeof high);
    }
}
#endif

/* qv_wide_entry() over a run. */
QV_INLINE void qv_decode_wide_run(const uint8_t *codes, float *entries) {
    QV_UNROLL
    for (int64_t i = 0; i < QV_CODE_RUN; i += QV_LANES) {
        const vi code = vi_load_u8(codes + i);
        const vi bits = vi_min(vi_min(QV_WIDE_BITS(FINE, code), QV_WIDE_BITS(MIDDLE, code)),
                               QV_WIDE_BITS(COARSE, code));
        vi_store(entries + i, bits & (code > 0));
    }
}

/* The codes of qv_wide_position(). */
QV_INLINE vi vi_wide_codes(vf x, int32_t threshold) {
    const vi bits = (vi)x;
    const vi upper =
        vi_max(QV_WIDE_PLACE(FINE, bits, threshold), QV_WIDE_PLACE(MIDDLE, bits, threshold));
    const vi lower = vi_max(QV_WIDE_PLACE(COARSE, bits, threshold), vi_splat(QV_CODE_UNIT));
    return vi_min(vi_max(upper, lower), bits) >> QV_CODE_UNIT_BITS;
}

/* What turns one block of a moment into codes of a dynamic book. */
typedef struct qv_state_encoder {
    bool is_signed;
    float least_entry; /* of the book's positive ones */
    float inverse_scale, threshold;
} qv_state_encoder;

/* Values over their scale, with their n and s in the unit of QV_EDGE_RATE. */
typedef struct qv_located {
    vf x, n, s;
} qv_located;

/* A positive second moment below the least entry counts as that entry. In the signed book, whose
 * lowest decade has one step, all that lies below 1e-6 goes by that edge. */
QV_INLINE qv_located qv_locate(qv_state_encoder encoder, vf values) {
    const vf x = values * encoder.inverse_scale, magnitude = encoder.is_signed ? vf_abs(x) : x;
    const vf raised = vf_max(magnitude, vf_splat(encoder.is_signed ? 1e-6f : encoder.least_entry));
    const vi n = vi_edge_steps(raised);
    const vf s = vf_fma(encoder.is_signed ? magnitude : raised, vf_edge_factor(n), -(vf)n);
    return (qv_located){x, (vf)n, s};
}

/* The codes as floats, yet to be truncated. */
QV_INLINE vf vf_place(qv_state_encoder encoder, qv_located at) {
    const bool is_signed = encoder.is_signed;
    const float unit = is_signed ? 0x1p96f : 0x1p97f;
    const vf across = vf_fma(at.s, vf_splat(1.0f / 3), vf_splat(-0.6f / unit));
    const vf least_line = vf_min(vf_min(at.s, at.s * 0.2f), across);
    const vf steps = vf_fma(least_line, vf_splat(1 / 1.8f), at.n);

    if (!is_signed) { /* the threshold joins the lines' constants, which saves an addition */
        const float last_slope = 256 / 0.9f, last_offset = 255 - last_slope + encoder.threshold;
        const vf position =
            vf_max(vf_fma(steps, vf_splat(unit), vf_splat(encoder.threshold - 1.5f)),
                   vf_fma(at.x, vf_splat(last_slope), vf_splat(last_offset)));
        return vf_keep_where_positive(at.x, position);
    }
    /* A signed moment stays below its book's last gap. */
    const vf level = vf_min(vf_fma(steps, vf_splat(unit), vf_splat(-0.5f)),
                            vf_abs(at.x) * (1 / encoder.least_entry));
    return (vf)((vi)level ^ ((vi)at.x & INT32_MIN)) + (QV_SIGNED_ZERO_CODE + encoder.threshold);
}

#endif
