/* What the runner does for an op while its context records a graph. */
#ifndef QV_CORE_GRAPH_H
#define QV_CORE_GRAPH_H

#include "operation.h"

/* Refuses an op that can't be recorded, or else sends its prepared call to the recording. */
qv_status qv_join_graph(qv_operation *op);

/* Scratch that lasts as long as the graph. */
qv_status qv_graph_scratch(qv_operation *op, size_t bytes, void **scratch);

#endif
