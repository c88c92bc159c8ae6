/* An optimizer's 8-bit moments, to and from floats: for inspecting and converting checkpoints.
 *
 * A moment is cut into blocks as in quaver/blockwise.h, and a value is an entry of a book times its
 * block's scale. Blocks that a step stores have a negative scale, or 0.
 * - `first` and `slow` go by the signed book. A step uses only its codes 1 to 253, so that code 0
 *   can stand for zero: zeroing any codes resets those values.
 * - `second` goes by the wide book times |scale|. Code 0 is zero, code 255 is 1, code 175 is 2^-5
 *   and code 63 is 2^-19. Below each of these three, a binade has 16, 8 and 4 evenly spaced codes.
 *
 * A step also reads what qv_blockwise_quantize, bitsandbytes and Quaver 0.1.0 store:
 * - A block of `second` with a positive scale goes by the unsigned book.
 * - In a signed block with a positive scale or a code 255, code 0 is the book's lowest entry,
 *   unless the block has no other code, or the element's `second` has code 0 too. */
#ifndef QUAVER_MOMENTS_H
#define QUAVER_MOMENTS_H

#include "quaver/blockwise.h"

/* values (f32) gets what a step reads from codes (u8, the same shape) and scales (f32 [blocks]),
 * not counting any other moment. All are in host memory. */
QV_API qv_status qv_moment_decode(qv_context *context, const qv_tensor *codes,
                                  const qv_tensor *scales, bool is_second, int64_t block_size,
                                  qv_tensor *values);

/* The reverse: stores values as a step would, but each by its nearest code. They must be finite,
 * and those of a second moment must not be negative. */
QV_API qv_status qv_moment_encode(qv_context *context, const qv_tensor *values, bool is_second,
                                  int64_t block_size, qv_tensor *codes, qv_tensor *scales);

#endif
