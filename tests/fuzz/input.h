/* A fuzzer's input, read as a row of choices. Zero is always the usual one, and the input goes on
 * with zeros past its end. A choice takes the same bytes whatever it is, so that a mutation changes
 * one thing. */
#ifndef FUZZ_INPUT_H
#define FUZZ_INPUT_H

#include "quaver/quaver.h"

#define COUNT(items) (sizeof(items) / sizeof(items)[0])
#define DRAW_FROM(items) ((items)[draw(COUNT(items))])

void begin_input(const uint8_t *data, size_t size);

/* Releases what was deferred, last first. */
void end_input(void);

/* Below `limit`, which is at most 256. */
size_t draw(size_t limit);

/* The same, but 0 for every small byte. */
size_t draw_rarely(size_t limit);

int64_t draw_size(void);    /* mostly small, but also 0, huge or negative */
int64_t draw_integer(void); /* at or beside some limit */
double draw_number(void);

/* Calls release(object) when the input ends, and gives the object. */
void *defer(void (*release)(void *object), void *object);

/* Zeros that last as long, and that AddressSanitizer guards to the byte. */
void *allocate(size_t bytes);

/* Stops the fuzzer with a finding unless the condition holds. */
void require(bool condition, const char *finding);

#endif
