#include "tensors.h"

#include <stdlib.h>
#include <string.h>

/* A tensor that would take more is given strides of 0. */
enum { MAX_BYTES = 1 << 16, MAX_TENSORS = 128, MAX_RANK = 8, READ = 1, WRITTEN = 2 };

typedef struct buffer {
    uint8_t *bytes, *before, *uses;
    size_t size;
} buffer;

static struct drawn {
    qv_tensor *tensor;
    buffer memory;
} drawn[MAX_TENSORS];
static size_t drawn_count;
static bool overlapping;

typedef enum twist {
    NO_TWIST,
    ABSENT_OR_NOT,
    OTHER_DTYPE,
    OTHER_SIZE,
    RELATED_SIZE,
    OTHER_RANK,
    OTHER_ORDER,
    OTHER_STRIDE,
    MISALIGNED,
    READ_ONLY,
    OTHER_DEVICE,
    SAME_HANDLE,
    SHARED_MEMORY,
    TWIST_COUNT
} twist;

typedef struct plan {
    outline form;
    int32_t fastest, odd_axis; /* the axis with the finest stride, and one with odd_factor times */
    int64_t odd_factor;
    size_t shift;
    bool read_only;
    qv_device device;
    const struct drawn *same, *host;
} plan;

void forget_tensors(void) {
    drawn_count = 0;
    overlapping = false;
}

/* Sizes that SwiGLU, masks and tiles make of one another, and near misses. */
static int64_t related_size(int64_t size, size_t choice) {
    if (size < 0 || size > INT64_MAX / 2) return size;
    const int64_t related[] = {size / 2, size * 2,           (size + 7) / 8,
                               size + 1, (size + 7) / 8 * 8, (size + 31) / 32 * 32,
                               size - 1};
    return related[choice % COUNT(related)];
}

static void add_twist(plan *p) {
    static const int64_t factors[] = {2, -1, 0, 3, -2, 16, INT32_MAX, INT64_MAX, INT64_MIN};
    const twist kind = (twist)draw_rarely(TWIST_COUNT);
    const size_t choice = draw(256);
    const int64_t size = draw_size();
    outline *form = &p->form;
    const int32_t axis = form->rank ? form->rank - 1 - (int32_t)(choice / 32) % form->rank : 0;
    const struct drawn *other = drawn_count ? &drawn[choice % drawn_count] : NULL;
    switch (kind) {
    case ABSENT_OR_NOT:
        form->absent = !form->absent;
        break;
    case OTHER_DTYPE:
        form->dtype = (qv_dtype)(choice % (QV_I32 + 2));
        break;
    case OTHER_SIZE:
        form->shape[axis] = size;
        break;
    case RELATED_SIZE:
        form->shape[axis] = related_size(form->shape[axis], choice);
        break;
    case OTHER_RANK:
        for (; form->rank < (int32_t)choice % MAX_RANK; form->rank++) form->shape[form->rank] = 1;
        form->rank = (int32_t)choice % MAX_RANK;
        break;
    case OTHER_ORDER:
        p->fastest = axis;
        break;
    case OTHER_STRIDE:
        p->odd_axis = axis;
        p->odd_factor = factors[choice % COUNT(factors)];
        break;
    case MISALIGNED:
        p->shift = choice;
        break;
    case READ_ONLY:
        p->read_only = true;
        break;
    case OTHER_DEVICE: /* only a label: a context of the CPU has to refuse a GPU's tensor */
        p->device = (qv_device){(qv_device_kind)(choice % 5), (int32_t)(choice / 128)};
        break;
    case SAME_HANDLE:
        p->same = other;
        break;
    case SHARED_MEMORY:
        p->host = other;
        p->shift = (size_t)size % 512;
        break;
    default:
        break;
    }
}

static double magnitude(int64_t value) {
    return value < 0 ? -(double)value : (double)value;
}

/* Sets the strides, and gives the bytes that they span, and those of them before index 0. */
static size_t lay_out(const plan *p, int64_t *strides, size_t *before_first) {
    const outline *form = &p->form;
    const double item = (double)qv_dtype_size(form->dtype);
    double span = item, backwards = 0;
    uint64_t stride = 1; /* wraps where the sizes are absurd */
    bool empty = false;
    for (int32_t step = 0; step < form->rank; step++) {
        const int32_t axis = (p->fastest + form->rank - step) % form->rank;
        const bool odd = axis == p->odd_axis;
        strides[axis] = (int64_t)(odd ? stride * (uint64_t)p->odd_factor : stride);
        const double reach = magnitude(strides[axis]) * (magnitude(form->shape[axis]) - 1) * item;
        span += reach;
        backwards += strides[axis] < 0 ? reach : 0;
        empty |= form->shape[axis] <= 0;
        if (form->shape[axis] > 1 && strides[axis] > 0) stride = (uint64_t)strides[axis];
        stride *= (uint64_t)form->shape[axis];
    }
    *before_first = empty || span > MAX_BYTES ? 0 : (size_t)backwards;
    if (empty) return 0;
    if (span <= MAX_BYTES) return (size_t)span;
    memset(strides, 0, MAX_RANK * sizeof *strides);
    return (size_t)item;
}

/* Zeros, any bits (NaNs, wild indices and step counts), or values that an op expects. */
static void fill(const buffer *b, qv_dtype dtype, size_t choice) {
    const size_t item = qv_dtype_size(dtype) ? qv_dtype_size(dtype) : 1;
    uint64_t state = choice;
    for (size_t at = b->size % item; at < b->size && choice % 4 != 1; at += item) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        uint32_t bits = (uint32_t)(state >> 32);
        if (choice % 4 == 2) bits = bits & 1 ? INT32_MAX : bits & 2 ? 0x7F800000 : 0xFFFFFFFF;
        if (choice % 4 == 0 && dtype == QV_I32) bits %= 8;
        if (choice % 4 == 0 && dtype <= QV_BF16) bits = (bits & 0x80FF80FF) | 0x40004000;
        memcpy(b->bytes + at, &bits, item);
    }
}

static void destroy_tensor(void *tensor) {
    qv_tensor_destroy(tensor);
}

qv_tensor *draw_tensor(outline usual) {
    plan p = {usual, .fastest = -1, .odd_axis = -1, .device = {QV_DEVICE_CPU, 0}};
    add_twist(&p);
    add_twist(&p);
    const size_t values = draw(256);
    if (p.same) return p.same->tensor;
    if (p.form.absent || drawn_count == MAX_TENSORS) return NULL;

    int64_t strides[MAX_RANK];
    size_t before_first;
    const size_t bytes = p.shift + lay_out(&p, strides, &before_first);
    buffer memory = p.host ? p.host->memory : (buffer){0};
    if (!memory.bytes || memory.size < bytes) {
        memory = (buffer){allocate(bytes), allocate(bytes), allocate(bytes), bytes};
        fill(&memory, p.form.dtype, values);
    }
    const qv_tensor_info info = {sizeof info,  memory.bytes + p.shift + before_first,
                                 p.form.dtype, p.device,
                                 p.form.rank,  p.form.shape,
                                 strides,      p.read_only};
    qv_tensor *tensor = NULL;
    const qv_status status = qv_tensor_borrow(&info, NULL, NULL, &tensor);
    require((status == QV_OK) == (tensor != NULL), "a handle came with an error, or none without");
    if (tensor) drawn[drawn_count++] = (struct drawn){defer(destroy_tensor, tensor), memory};
    return tensor;
}

/* Marks the bytes of the elements from `axis` on. NOLINTNEXTLINE(misc-no-recursion) */
static void mark(const qv_tensor_info *info, int32_t axis, uint8_t *at, uint8_t use) {
    const int64_t item = (int64_t)qv_dtype_size(info->dtype);
    if (axis == info->rank) {
        for (int64_t i = 0; i < item; i++) {
            overlapping |= at[i] && (at[i] | use) & WRITTEN;
            at[i] |= use;
        }
        return;
    }
    const int64_t size = info->shape[axis], stride = size > 1 ? info->strides[axis] * item : 0;
    overlapping |= size > 1 && stride == 0 && use == WRITTEN;
    for (int64_t i = 0; i < (stride ? size : 1); i++) mark(info, axis + 1, at + i * stride, use);
}

void will_use(const qv_tensor *tensor, bool written) {
    for (size_t i = 0; i < drawn_count; i++) {
        if (drawn[i].tensor != tensor) continue;
        qv_tensor_info info = {.size = sizeof info};
        require(qv_tensor_describe(tensor, &info) == QV_OK, "a tensor can't be described");
        for (int32_t axis = 0; axis < info.rank; axis++)
            if (info.shape[axis] == 0) return;
        const buffer *b = &drawn[i].memory;
        mark(&info, 0, b->uses + ((uint8_t *)info.data - b->bytes), written ? WRITTEN : READ);
    }
}

void before_call(void) {
    for (size_t i = 0; i < drawn_count; i++)
        memcpy(drawn[i].memory.before, drawn[i].memory.bytes, drawn[i].memory.size);
    (void)qv_writer_create(NULL); /* leaves a message that no op gives */
}

static bool only_outputs_changed(const buffer *b) {
    if (memcmp(b->bytes, b->before, b->size) == 0) return true;
    for (size_t at = 0; at < b->size; at++)
        if (b->bytes[at] != b->before[at] && !(b->uses[at] & WRITTEN)) return false;
    return true;
}

void expect_outcome(qv_status status) {
    const char *message = qv_last_error();
    require(status == QV_OK || (*message && !strstr(message, "writer")), "a refusal is silent");
    require(status != QV_OK || !overlapping, "an output that overlaps was taken");
    for (size_t i = 0; i < drawn_count; i++) {
        const buffer *b = &drawn[i].memory;
        if (status == QV_OK)
            require(only_outputs_changed(b), "a call wrote outside its outputs");
        else
            require(memcmp(b->bytes, b->before, b->size) == 0, "a refused call wrote");
    }
}
