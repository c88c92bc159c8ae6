/* The library's own calls of malloc and its kin, counted and made to fail. */
#ifndef HARNESS_HEAP_H
#define HARNESS_HEAP_H

#include "quaver/quaver.h"

typedef struct heap_use {
    int64_t fail_at; /* request number `fail_at` fails; negative: none does */
    int64_t requests;
    int64_t live_blocks, live_bytes; /* more than when the watch began */
} heap_use;

/* Watches one thread's calls until the innermost case ends. Gives NULL where the library isn't a
 * 64-bit shared object of glibc's, whose imports can be redirected. */
heap_use *watch_heap(void);

/* While the harness makes calls of its own, no request is counted or fails. */
void spare_requests(bool spared);

#endif
