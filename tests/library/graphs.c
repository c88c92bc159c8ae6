/* Graphs: ops that are recorded once and replayed. */
#include "harness/harness.h"

typedef struct two_sums {
    qv_tensor *a, *b, *strided, *y;
} two_sums;

/* y = a + 2b. The strided tensor is staged, so both ops take scratch. */
static qv_status add_twice(void *user) {
    const two_sums *job = user;
    const qv_status status = qv_add(context, job->a, job->b, job->strided);
    return status == QV_OK ? qv_add(context, job->strided, job->b, job->y) : status;
}

static two_sums new_sums(void) {
    const shape size = SHAPE(64);
    two_sums job = {.a = in(filled(QV_F32, size, 1)),
                    .b = in(filled(QV_F32, size, 2)),
                    .y = in(zeros(QV_F32, size))};
    MUST(qv_tensor_view(in(zeros(QV_F32, SHAPE(128))), 0, 1, size.sizes, (int64_t[]){2},
                        &job.strided));
    keep_tensor(job.strided);
    return job;
}

static void expect_all(const qv_tensor *y, double wanted) {
    array *found = zeros(QV_F32, SHAPE(64));
    RUN(qv_tensor_copy(context, y, out(found)));
    expect_same("y", found, filled(QV_F32, SHAPE(64), wanted));
}

TEST_ON(ON_GPUS, a_replay_follows_what_the_tensors_hold) {
    two_sums job = new_sums();
    qv_graph *graph = NULL;
    MUST(qv_graph_record(context, add_twice, &job, &graph));
    expect_all(job.y, 0);
    for (int b = 2; b < 5; b++) {
        MUST(qv_tensor_copy(context, in(filled(QV_F32, SHAPE(64), b)), job.b));
        MUST(qv_graph_replay(context, graph));
        expect_all(job.y, 1 + 2 * b);
    }
    CASE("another stream") {
        use_context(&target.options);
        RUN(qv_context_set_stream(context, (void *)2)); /* NOLINT(performance-no-int-to-ptr) */
        REFUSED(QV_ERROR_ARGUMENT, "stream", qv_graph_replay(context, graph));
    }
    qv_graph_destroy(graph);
}

static qv_status record_again(void *user) {
    qv_graph *inner;
    return qv_graph_record(context, add_twice, user, &inner);
}

TEST_ON(ON_GPUS, a_recording_that_fails_runs_nothing_and_leaves_the_context_usable) {
    two_sums job = new_sums(), short_output = job, on_host = job;
    qv_graph *graph = NULL;
    short_output.y = in(zeros(QV_F32, SHAPE(3)));
    on_host.a = on_host.b = in(on_device(zeros(QV_F32, SHAPE(64)), QV_DEVICE_CPU));
    on_host.strided = in(on_device(zeros(QV_F32, SHAPE(64)), QV_DEVICE_CPU));
    REFUSED(QV_ERROR_SHAPE, "y", qv_graph_record(context, add_twice, &short_output, &graph));
    REFUSED(QV_ERROR_DEVICE, "graph", qv_graph_record(context, add_twice, &on_host, &graph));
    REFUSED(QV_ERROR_ARGUMENT, "recording", qv_graph_record(context, record_again, &job, &graph));
    CHECK(!graph);
    expect_all(job.strided, 0);
    MUST(add_twice(&job));
    expect_all(job.y, 5);
}

TEST_ON(ON_ONE_CPU_TIER, a_graph_needs_a_gpu_and_its_arguments) {
    qv_graph *graph = NULL;
    REFUSED(QV_ERROR_UNAVAILABLE, "GPU", qv_graph_record(context, add_twice, NULL, &graph));
    REFUSED(QV_ERROR_ARGUMENT, "work", qv_graph_record(context, NULL, NULL, &graph));
    REFUSED(QV_ERROR_ARGUMENT, "graph", qv_graph_record(context, add_twice, NULL, NULL));
    REFUSED(QV_ERROR_ARGUMENT, "graph", qv_graph_replay(context, graph));
    qv_graph_destroy(graph);
}
