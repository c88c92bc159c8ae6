/* Ops that are recorded once on a GPU, and then queued together at the cost of one launch. */
#ifndef QUAVER_GRAPH_H
#define QUAVER_GRAPH_H

#include "quaver/context.h"

typedef struct qv_graph qv_graph;

/* Calls work(user), and records the ops that it makes through `context` in place of running them.
 * They are checked as usual, and must be on the context's GPU. A model's functions are refused, and
 * so is another recording. `work` must not wait for the whole device, nor may another thread
 * meanwhile. If it fails, its status is returned.
 *
 * The graph holds the ops' options and scratch, but only the addresses of their tensors. A context
 * without a GPU gives QV_ERROR_UNAVAILABLE. */
QV_API qv_status qv_graph_record(qv_context *context, qv_status (*work)(void *user), void *user,
                                 qv_graph **graph);

/* Queues the ops, on whatever their tensors' memory then holds. All of that memory must still be
 * there, and the context must have the GPU and the stream of the recording. */
QV_API qv_status qv_graph_replay(qv_context *context, const qv_graph *graph);

/* Takes NULL. A replay that is queued still finishes. */
QV_API void qv_graph_destroy(qv_graph *graph);

#endif
