/* Cases: named parts of a test that fail on their own and free what they made. */
#ifndef HARNESS_CASE_H
#define HARNESS_CASE_H

#include "quaver/quaver.h"

#define COUNT(items) (sizeof(items) / sizeof(items)[0])

/* Runs the block that follows under a label, which failures show and which seeds the random
 * numbers. Cases nest. Leave the block by its end or by `continue`, never by `break` or `return`.
 */
#define CASE(...) for (bool in_case = begin_case(__VA_ARGS__); in_case; in_case = end_case())

/* Adds to what a failure shows of the outermost case, without changing its random numbers. */
__attribute__((format(printf, 1, 2))) void describe_case(const char *format, ...);

/* Fails the test, which goes on, unless the condition holds. Gives the condition. */
#define EXPECT(condition, ...) ((condition) ? true : record_failure(__VA_ARGS__))
#define CHECK(condition) EXPECT(condition, "line %d: %s", __LINE__, #condition)

/* Ends the test if a call that sets it up fails. */
#define MUST(call) require_ok(call, #call)

/* Calls release(object) when the innermost case, or else the test, ends. Gives the object. */
void *defer(void (*release)(void *object), void *object);

/* These last as long as the innermost case. */
__attribute__((returns_nonnull)) void *allocate_zeroed(int64_t count, size_t item_bytes);
qv_tensor *keep_tensor(qv_tensor *tensor);
qv_int8_weight *keep_weight(qv_int8_weight *weight);

/* Replaces `context` by a new one until the innermost case ends. */
void use_context(const qv_context_options *options);
void use_threads(int32_t threads);

uint64_t next_random(uint64_t *state); /* of a stream apart from the case's */
uint64_t random_bits(void);
int64_t random_below(int64_t limit);
double random_uniform(void); /* in (0, 1) */
double random_gaussian(void);

/* For the macros above and the runner. */
__attribute__((format(printf, 1, 2))) bool begin_case(const char *format, ...);
bool end_case(void);
__attribute__((format(printf, 1, 2))) bool record_failure(const char *format, ...);
void require_ok(qv_status status, const char *call);
void begin_test(const char *name);
void end_test(void);
const char *case_label(void);
int failure_count(void);

#endif
