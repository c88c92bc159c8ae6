/* A parameter with its gradient and optimizer state, as arrays. */
#ifndef OPTIMIZER_PARAMETER_H
#define OPTIMIZER_PARAMETER_H

#include "books.h"

#define EACH_METHOD(method)                                                                        \
    for (qv_optimizer_method method = QV_OPTIMIZER_ADAM; method <= QV_OPTIMIZER_ADEMAMIX; method++)
#define EACH_STATE_WIDTH(bits) for (int bits = 8; bits <= 32; bits += 24)

enum { FIRST, SECOND, SLOW, MOMENT_COUNT };

typedef struct parameter {
    const qv_optimizer_options *options;
    array *param, *grad, *step;
    array *moments[MOMENT_COUNT], *scales[MOMENT_COUNT];
    array *trust, *norm_history;
    uint64_t seed;
    int64_t offset;
    array *gradient_sums, *trust_sums;
    bool unsigned_second;
} parameter;

/* qv_step_options with arrays; NULL or all zeros gives the defaults. */
typedef struct step_controls {
    double max_grad_norm;
    array *loss_scale, *overflow, *grad_norm;
    bool detect_overflow;
    int64_t chunk_size;
    array *non_finite;
} step_controls;

const char *method_name(qv_optimizer_method method);

/* The defaults, but with momentum, decay and a rate that shows in a 16-bit parameter. */
qv_optimizer_options *lively_options(qv_optimizer_method method);

/* Random values and a random gradient, with fresh state. */
parameter new_parameter(const qv_optimizer_options *options, qv_dtype dtype, shape sizes, int bits);
parameter copy_parameter(const parameter *p);

/* Puts the state of a parameter that hasn't been stepped in pinned memory. */
void offload(parameter *p);

void draw_gradient(parameter *p, double deviation);
void fill(array *a, double value);

/* The last code that a step gives a signed moment. */
enum { TOP_SIGNED_CODE = 253 };

/* The book of a block with this stored scale, and what its entries are multiplied by. */
static inline const float *book_of(int moment, double scale) {
    if (moment != SECOND) return book_values(QV_CODE_BOOK_SIGNED);
    return scale < 0 ? wide_book() : book_values(QV_CODE_BOOK_UNSIGNED);
}

static inline double factor_of(int moment, double scale) {
    return moment == SECOND ? fabs(scale) : scale;
}

/* Decoded, as a step reads it; 0 if the parameter has no such moment. */
double moment_at(const parameter *p, int moment, int64_t index);

/* `output` is in or in_out. */
qv_optimizer_entry entry_of(const parameter *p, qv_tensor *(*output)(array *));
qv_step_options step_options_of(const step_controls *controls);

/* Steps the list in one call, and reads everything back. */
bool run_step(const parameter *list, size_t count, const step_controls *controls);

/* The same for any of the three functions that take a list. */
typedef enum step_part { MEASURE_GRADIENTS, MEASURE_TRUST, APPLY } step_part;
bool run_part(step_part part, const parameter *list, size_t count, const step_controls *controls);

/* All that a step may write has the same bits in both. */
bool expect_same_parameter(const parameter *p, const parameter *wanted);

#endif
