/* Arrays as tensors on the target, and the calls that use them. */
#ifndef HARNESS_PLACEMENT_H
#define HARNESS_PLACEMENT_H

#include "array.h"

/* How a tensor lies in its memory. The bytes round and between its elements are NaNs, and an output
 * must leave them so. On the host the memory ends at a guard page. */
typedef enum placement {
    PLACE_PACKED,     /* on a GPU 256-byte aligned; on the host right before the guard page */
    PLACE_OFFSET,     /* packed, one element past an aligned address */
    PLACE_UNALIGNED,  /* packed, at an odd address */
    PLACE_PADDED,     /* aligned rows with gaps between them */
    PLACE_RAGGED,     /* rows with a gap of one element */
    PLACE_STRIDED,    /* every second element */
    PLACE_TRANSPOSED, /* the first axis is the fastest */
    PLACE_REVERSED,   /* negative strides */
    PLACE_MIXED,      /* each tensor takes one of the above at random */
    PLACE_DRAWN,      /* see use_drawn_placements */
} placement;

#define EACH_PLACEMENT(how) for (placement how = PLACE_PACKED; how <= PLACE_MIXED; how++)

const char *placement_name(placement how);

/* Arrays made from now until the innermost case ends are placed so. */
void use_placement(placement how);

/* The same, but each array gets its own order of axes, gaps and signs, and if `shifted` its own
 * misalignment. They follow from the seed, and leave the case's random numbers alone. */
void use_drawn_placements(uint64_t seed, bool shifted);

/* Before an array's first use as a tensor: places it alone so, or on another device. Gives it. */
array *placed(array *a, placement how);
array *on_device(array *a, qv_device_kind kind);

/* An array's tensor, always the same one, or NULL for NULL. `in` uploads what has changed. `out`
 * fills it with poison, and has the next RUN or REFUSED read it back into the array. `in_out` does
 * that without the poison. */
qv_tensor *in(array *a);
qv_tensor *out(array *a);
qv_tensor *in_out(array *a);

/* Reads the tensor back into the array, and gives that. */
array *fetch(array *a);

/* For packed tensors too big to mirror on the host: fills one with copies of an array, and reads
 * the part that starts `offset` elements in. */
void fill_with_repeats(array *period, qv_tensor *tensor);
array *read_part(const qv_tensor *tensor, int64_t offset, shape sizes);

/* Expects QV_OK, and gives whether it came. */
#define RUN(call) finish_run(call, #call)

/* Expects the status, a message with the word `argument` (or one of "a|b") and unchanged outputs.
 */
#define REFUSED(status, argument, call) finish_refusal(call, status, argument, #call)

/* For the macros above and the rest of the harness. */
bool finish_run(qv_status status, const char *call);
bool finish_refusal(qv_status status, qv_status wanted, const char *argument, const char *call);
struct storage *new_storage(void);
void forget_outputs(void);

#endif
