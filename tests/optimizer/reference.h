/* One optimizer step in float64, written from the formulas in quaver/optimizer.h. */
#ifndef OPTIMIZER_REFERENCE_H
#define OPTIMIZER_REFERENCE_H

#include "parameter.h"

/* A value, and how far f32 arithmetic may land from it; cancellation doesn't shrink that. */
typedef struct bounded {
    double value, slack;
} bounded;

typedef struct wanted_element {
    bounded param, moments[MOMENT_COUNT];
    bounded gradient; /* as the method took it */
    bounded update;   /* at rate 1 */
    bool skipped;
} wanted_element;

typedef struct wanted_step {
    wanted_element *elements;
    matrix trust, norm_history;
} wanted_step;

/* Over the unscaled gradient's elements whose square is finite in f32. */
double gradient_squares(const parameter *p, double loss_scale);

wanted_step reference_step(const parameter *before, double loss_scale, double global_clip);

/* Steps the list in one call, and holds all that it wrote to the reference. As that starts from
 * the library's own state, a run of these checks every step to f32 rounding. */
void check_step(const parameter *list, size_t count, const step_controls *controls);

/* That many, each with new gradients. */
void check_steps(parameter *list, size_t count, const step_controls *controls, int steps);

#endif
