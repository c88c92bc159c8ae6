/* Optimizers with 8-bit or 32-bit state. One call steps a whole list of parameters. */
#ifndef QUAVER_OPTIMIZER_H
#define QUAVER_OPTIMIZER_H

#include "quaver/blockwise.h"

/* With t the step from 1, g the unscaled and clipped gradient, and the moments m (first),
 * v (second) and s (slow). Coupled decay is g += weight_decay p beforehand; decoupled decay is
 * p *= 1 - lr weight_decay beforehand, except in LAMB. */
typedef enum qv_optimizer_method {
    /* m, v: torch.optim.Adam, or AdamW with decoupled decay. */
    QV_OPTIMIZER_ADAM = 0,
    /* m, v: u = Adam's update at rate 1, plus weight_decay p if decoupled; p -= lr ratio u, with
     * ratio = trust_coefficient min(|p|, max_weight_norm) / |u|. */
    QV_OPTIMIZER_LAMB,
    /* m = beta1 m + lr ratio (g + weight_decay p); p -= m, with coupled decay only and
     * ratio = trust_coefficient min(|p|, max_weight_norm) / (|g| + weight_decay |p|). */
    QV_OPTIMIZER_LARS,
    /* p -= lr sign(beta1 m + (1 - beta1) g); then m = beta2 m + (1 - beta2) g. */
    QV_OPTIMIZER_LION,
    /* m, unless beta1 is 0: torch.optim.SGD with momentum beta1. */
    QV_OPTIMIZER_SGD,
    /* v, and m unless beta1 is 0: torch.optim.RMSprop with alpha beta2 and momentum beta1. */
    QV_OPTIMIZER_RMSPROP,
    /* v: torch.optim.Adagrad. */
    QV_OPTIMIZER_ADAGRAD,
    /* m, v, s = beta3 s + (1 - beta3) g: p -= lr (m / c1 + alpha s) / (sqrt(v) / c2 + eps). */
    QV_OPTIMIZER_ADEMAMIX
} qv_optimizer_method;

/* For Adam and LAMB, with c1 = 1 - beta1^t and c2 = sqrt(1 - beta2^t). */
typedef enum qv_bias_correction {
    QV_BIAS_CORRECTION_MOMENTS = 0, /* the update is (m / c1) / (sqrt(v) / c2 + eps) */
    QV_BIAS_CORRECTION_NONE,        /* it is m / (sqrt(v) + eps) */
    QV_BIAS_CORRECTION_RATE         /* the same, and its rate is lr c2 / c1 */
} qv_bias_correction;

/* The hyperparameters of a group of parameters. A field that the method doesn't use must keep its
 * value from qv_optimizer_defaults(method), or the step is refused. */
typedef struct qv_optimizer_options {
    size_t size;
    qv_optimizer_method method;
    double lr;
    const qv_tensor *lr_tensor; /* replaces lr: one f32, on the parameters' device */
    double beta1;
    double beta2;
    double beta3;
    double eps;
    double weight_decay;
    bool decoupled_decay;
    bool maximize;            /* negate the gradient */
    bool skip_zeros;          /* an element whose gradient is 0 keeps its value and moments */
    bool stochastic_rounding; /* of f16 and bf16 parameters, on by default */
    bool nesterov;            /* SGD */
    qv_bias_correction bias_correction;
    double dampening;           /* SGD */
    double lr_decay;            /* Adagrad */
    double initial_accumulator; /* Adagrad: added to v at step 1 */
    double alpha;               /* AdEMAMix */
    int64_t alpha_warmup;       /* AdEMAMix: steps over which alpha grows from 0; 0: none */
    int64_t beta3_warmup;       /* AdEMAMix: steps over which 1 / ln(beta3) grows from beta1's */
    double trust_coefficient;   /* LAMB, LARS; the ratio is 1 where |p| or its divisor is 0 */
    double max_weight_norm;     /* LAMB, LARS; 0: no limit */
    double max_trust_ratio;     /* LAMB, LARS; 0: no limit */
    int32_t clip_percentile;    /* clip a tensor's gradient norm to this rank, from 0, among its
                                 * last 100 (this one included); 100: don't */
    int64_t block_size;         /* of 8-bit state: a power of two from 32 to 4096 */
} qv_optimizer_options;

/* Writes the defaults of options->method to the first options->size bytes. */
QV_API qv_status qv_optimizer_fill_defaults(qv_optimizer_options *options);

/* The usual values for `method`; Adam's are AdamW's. Set the fields that you need on top. */
static inline qv_optimizer_options qv_optimizer_defaults(qv_optimizer_method method) {
    qv_optimizer_options options;
    options.size = sizeof options;
    options.method = method;
    (void)qv_optimizer_fill_defaults(&options); /* a step refuses an unknown method */
    return options;
}

#define QV_NORM_HISTORY_LENGTH 100

/* One parameter with its gradient and state; what the method doesn't use is NULL. State that an
 * option has turned off may stay, and is left as it is: the momentum of SGD and RMSprop while beta1
 * is 0, and norm_history while clip_percentile is 100.
 *
 * A moment has the parameter's shape, and is f32 without scales, or u8 with scales f32 [blocks],
 * as quaver/moments.h describes. A step rounds each to the code above or below at random, so that
 * none stalls. An entry's moments have one dtype and start as zeros; zeroing codes restarts them.
 * They live with the parameter, or all in pinned memory, from which a GPU streams them. The rest
 * lives with it. */
typedef struct qv_optimizer_entry {
    size_t size; /* also the distance between the entries of a list */
    const qv_optimizer_options *options;
    qv_tensor *param;      /* float */
    const qv_tensor *grad; /* like param; NULL: the entry is skipped */
    qv_tensor *step;       /* one i32: the steps taken */
    qv_tensor *first;
    qv_tensor *first_scales;
    qv_tensor *second;
    qv_tensor *second_scales;
    qv_tensor *slow;
    qv_tensor *slow_scales;
    qv_tensor *trust; /* LAMB, LARS, optional: f32 [3] gets the limited |p|, divisor, ratio */
    qv_tensor *norm_history; /* with clip_percentile: f32 [100] of norms^2, step t at t % 100 */
    uint64_t seed;           /* of a 16-bit param's rounding */
    int64_t offset; /* of a shard in its parameter, in elements: it gets the whole's draws */
    /* Of a shard, optional: sums over the whole parameter, which a step takes in place of its own.
     * See qv_optimizer_measure_gradients. */
    qv_tensor *gradient_sums; /* f32 [3] */
    qv_tensor *trust_sums;    /* LAMB, LARS: f32 [2] */
    bool unsigned_second;     /* store an 8-bit `second` by the unsigned book, not the wide one */
} qv_optimizer_entry;

typedef struct qv_optimizer_state_options {
    size_t size;
    int32_t bits;          /* 8 or 32 */
    int64_t min_8bit_size; /* smaller parameters get 32-bit state anyway */
    bool offload;          /* keep a GPU parameter's moments in pinned host memory */
} qv_optimizer_state_options;

static inline qv_optimizer_state_options qv_optimizer_state_defaults(void) {
    qv_optimizer_state_options options = {sizeof options, 8, 4096, false};
    return options;
}

typedef enum qv_state_kind {
    QV_STATE_STEP = 0, /* one value, of rank 0 */
    QV_STATE_MOMENT,   /* has the parameter's shape */
    QV_STATE_SCALES,   /* a vector, which lives with its moment */
    QV_STATE_VECTOR
} qv_state_kind;

typedef struct qv_state_tensor_info {
    const char *name; /* of its field in qv_optimizer_entry */
    qv_state_kind kind;
    qv_dtype dtype;
    int64_t length; /* its number of values */
    bool used;      /* by a step with these options */
    bool optional;  /* a run of this method may be without it */
} qv_state_tensor_info;

#define QV_MAX_STATE_TENSORS 9

/* Checks both kinds of options, and lists the state that a parameter of `count` values can have
 * under this method, for a caller that makes the tensors itself. `storage` may be NULL. */
QV_API qv_status qv_optimizer_describe_state(const qv_optimizer_options *options,
                                             const qv_optimizer_state_options *storage,
                                             int64_t count,
                                             qv_state_tensor_info tensors[QV_MAX_STATE_TENSORS],
                                             size_t *tensor_count);

/* Makes the fresh state, beside the parameter, of an entry whose size, options and param are set
 * and whose state is NULL. The argument `options` may be NULL, for the defaults. */
QV_API qv_status qv_optimizer_state_create(qv_context *context,
                                           const qv_optimizer_state_options *options,
                                           qv_optimizer_entry *entry);

/* Destroys an entry's state tensors, not its param or grad, and sets them to NULL. */
QV_API void qv_optimizer_state_destroy(qv_optimizer_entry *entry);

/* What applies to a whole step. The tensors are optional, one f32 each, with the parameters. */
typedef struct qv_step_options {
    size_t size;
    double max_grad_norm;        /* gradients are multiplied by min(1, this / (norm + 1e-6)), the
                                  * norm being over all of them, before percentile clipping; 0: off */
    const qv_tensor *loss_scale; /* gradients are divided by it first */
    qv_tensor *overflow;         /* if not 0, the step changes no parameter, state or step count */
    bool detect_overflow;        /* first set `overflow` to whether any gradient is NaN or Inf */
    qv_tensor *grad_norm;        /* gets the norm over all gradients, unscaled, before clipping: NaN
                                  * or Inf if an element or its square is */
    int64_t chunk_size;          /* values of pinned state on the GPU at a time, rounded up to whole
                                  * blocks; changes no bit of the result */
    qv_tensor *non_finite;       /* set to 1 if the step leaves an element out for its gradient (see
                                  * qv_optimizer_step), and never cleared; `overflow` comes first */
} qv_step_options;

static inline qv_step_options qv_step_defaults(void) {
    qv_step_options options = {sizeof options,   0.0, NULL, NULL, false, NULL,
                               INT64_C(1) << 24, NULL};
    return options;
}

/* Refuses the numbers that a step would refuse. It doesn't look into the tensors. */
QV_API qv_status qv_step_check_options(const qv_step_options *options);

/* Steps every entry that has a gradient; all live on one device, and no two share a parameter.
 * Gradients aren't changed. An element whose unscaled gradient, or its square, isn't finite keeps
 * its value and moments. It shows in `grad_norm` and `non_finite`, but clipping and trust ratios go
 * by the other elements, which step as usual. */
QV_API qv_status qv_optimizer_step(qv_context *context, const qv_optimizer_entry *entries,
                                   size_t count, const qv_step_options *options);

/* Where parameters are split across processes, clipping and trust ratios need norms that no one
 * process has. A step then has three parts, each given the same entries and options:
 *  1. qv_optimizer_measure_gradients; then add up each `gradient_sums` over its parameter's shards.
 *     Needed for max_grad_norm, grad_norm, detect_overflow, clip_percentile and LARS.
 *  2. qv_optimizer_measure_trust; then add up each `trust_sums` likewise. Needed for LAMB and LARS.
 *  3. qv_optimizer_step.
 * The first two write those sums, in the entries that have them, and nothing else. */

/* Gives the sum of the unscaled gradient's finite squares, that of its other squares (0, Inf or
 * NaN), and a number that is above 0 if the gradient holds a NaN or Inf. */
QV_API qv_status qv_optimizer_measure_gradients(qv_context *context,
                                                const qv_optimizer_entry *entries, size_t count,
                                                const qv_step_options *options);

/* Gives the sum of the parameter's squares, and that of LAMB's coming update (for LARS, 0). */
QV_API qv_status qv_optimizer_measure_trust(qv_context *context, const qv_optimizer_entry *entries,
                                            size_t count, const qv_step_options *options);

#endif
