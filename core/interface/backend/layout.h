/* Where an element lies in each tiled layout; shared by CPU and GPU code. */
#ifndef QV_BACKEND_LAYOUT_H
#define QV_BACKEND_LAYOUT_H

#include "backend/host_device.h"
#include "backend/op_args.h"

/* The offset of row r, column c of the tiled tensor (after any transpose). In every layout, columns
 * 4j to 4j + 3 of a row are adjacent. */
QV_HOST_DEVICE int64_t qv_tiled_offset(const qv_tiled_shape *tiled, int64_t r, int64_t c) {
    const int64_t panel = 32 * tiled->rows * (c >> 5);
    switch (tiled->layout) {
    case QV_LAYOUT_COL32:
        return panel + 32 * r + (c & 31);
    case QV_LAYOUT_COL_TURING:
        return panel + 256 * (r >> 3) + 128 * (r & 1) + 16 * ((c & 31) >> 2) + 4 * ((r & 7) >> 1) +
               (c & 3);
    case QV_LAYOUT_COL_AMPERE:
        return panel + 1024 * (r >> 5) + 32 * (8 * ((r & 7) >> 1) + 2 * ((r & 31) >> 3) + (r & 1)) +
               (c & 31);
    default:
        return r * tiled->columns + c;
    }
}

#endif
