#include "graph.h"

#include <stdlib.h>

#include "recording.h"

/* The ops run one after another, so each reuses the newest block unless it needs a larger one. */
typedef struct scratch_block {
    qv_memory memory;
    struct scratch_block *older;
} scratch_block;

struct qv_graph {
    qv_recording recording; /* without scratch of its own */
    qv_device device;
    void *stream, *recording_stream;
    scratch_block *scratch;
};

qv_status qv_join_graph(qv_operation *op) {
    if (op->operand_count == 0)
        return QV_FAIL(QV_ERROR_ARGUMENT, "the context records a graph, which takes only ops");
    if (!qv_on_gpu(op->device))
        return QV_FAIL(QV_ERROR_DEVICE, "the op is on %s, but the context records a graph on %s",
                       qv_device_text(op->device).chars, qv_device_text(op->context->device).chars);
    op->call.stream = op->context->graph->recording_stream;
    return QV_OK;
}

qv_status qv_graph_scratch(qv_operation *op, size_t bytes, void **scratch) {
    qv_graph *graph = op->context->graph;
    if (!graph->scratch || graph->scratch->memory.bytes < bytes) {
        qv_call unrecorded;
        qv_memory memory;
        (void)qv_prepare_call(op->context, op->device, &unrecorded);
        QV_TRY(qv_allocate(op->context, &unrecorded, op->device, bytes, false, &memory));
        scratch_block *block = malloc(sizeof *block);
        if (!block) {
            qv_release(&memory);
            return QV_FAIL(QV_ERROR_MEMORY, "out of memory: can't list a graph's scratch");
        }
        *block = (scratch_block){memory, graph->scratch};
        graph->scratch = block;
    }
    *scratch = graph->scratch->memory.data;
    return QV_OK;
}

typedef struct record_job {
    qv_context *context;
    qv_graph *graph;
    qv_call call;
    qv_status (*work)(void *user);
    void *user;
    qv_status work_status; /* whose message is set already */
} record_job;

static qv_status run_work(void *user) {
    record_job *job = user;
    job->graph->recording_stream = job->call.stream;
    job->context->graph = job->graph;
    job->work_status = job->work(job->user);
    job->context->graph = NULL;
    return job->work_status;
}

static qv_status record(void *user) {
    record_job *job = user;
    qv_recording *recording = &job->graph->recording;
    const qv_status status =
        recording->runtime->record(&job->call, run_work, job, &recording->graph);
    QV_TRY(job->work_status);
    return qv_report(&job->call, status);
}

static qv_status check_context(const qv_context *context) {
    QV_TRY(qv_require("context", context));
    if (context->graph) return QV_FAIL(QV_ERROR_ARGUMENT, "the context is recording a graph");
    if (qv_can_record(context, context->device)) return QV_OK;
    return QV_FAIL(QV_ERROR_UNAVAILABLE, "the context is on %s; a graph needs a GPU",
                   qv_device_text(context->device).chars);
}

qv_status qv_graph_record(qv_context *context, qv_status (*work)(void *user), void *user,
                          qv_graph **graph) {
    QV_TRY(qv_require("graph", (const void *)graph));
    *graph = NULL;
    if (!work) return QV_FAIL(QV_ERROR_ARGUMENT, "work is NULL");
    QV_TRY(check_context(context));
    record_job job = {context, malloc(sizeof *job.graph), .work = work, .user = user};
    if (!job.graph) return QV_FAIL(QV_ERROR_MEMORY, "out of memory: can't make a graph");
    const qv_backend *backend = qv_prepare_call(context, context->device, &job.call);
    *job.graph = (qv_graph){.recording.runtime = backend->runtime,
                            .device = context->device,
                            .stream = context->stream};
    const qv_status status = qv_with_device(backend, &job.call, record, &job);
    if (status == QV_OK)
        *graph = job.graph;
    else
        qv_graph_destroy(job.graph);
    return status;
}

qv_status qv_graph_replay(qv_context *context, const qv_graph *graph) {
    QV_TRY(qv_require("graph", graph));
    QV_TRY(check_context(context));
    /* The scratch is ordered on that stream. */
    if (context->device.index != graph->device.index || context->stream != graph->stream)
        return QV_FAIL(QV_ERROR_ARGUMENT, "the graph was recorded on another GPU or stream");
    return qv_replay(context, graph->device, &graph->recording);
}

void qv_graph_destroy(qv_graph *graph) {
    if (!graph) return;
    if (graph->recording.graph) graph->recording.runtime->discard(graph->recording.graph);
    for (scratch_block *block = graph->scratch, *older; block; block = older) {
        older = block->older;
        qv_release(&block->memory);
        free(block);
    }
    free(graph);
}
