/* Opening a file by its path. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "files/reader.h"

/* Only the end of a long path is shown, to leave room for the cause. */
static void prefix_path(const char *path) {
    enum { SHOWN_BYTES = 200 };
    const size_t length = strlen(path);
    if (length > SHOWN_BYTES)
        qv_prefix_error("...%s: ", path + length - SHOWN_BYTES);
    else
        qv_prefix_error("%s: ", path);
}

qv_status qv_fail_io(const char *path, const char *action, int cause) {
#ifdef __EMSCRIPTEN__
    qv_set_error("can't %s: WebAssembly has no files; use a buffer", action);
#else
    qv_set_error("can't %s: %s", action, strerror(cause));
#endif
    prefix_path(path);
    errno = cause;
    return QV_ERROR_IO;
}

#ifdef __EMSCRIPTEN__
static qv_status open_path(const char *path, qv_file **file) {
    (void)file;
    return qv_fail_io(path, "open it", ENOSYS);
}
#else
typedef struct mapping {
    void *data;
    size_t bytes;
} mapping;

static void unmap(void *user) {
    mapping *map = user;
    if (map->data) munmap(map->data, map->bytes);
    free(map);
}

/* Reading a file tensor by tensor then keeps only one resident. A page comes back when touched. */
static void drop_pages(void *data, size_t bytes) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t lead = (uintptr_t)data % page;
    if (bytes >= page) (void)madvise((char *)data - lead, lead + bytes, MADV_DONTNEED);
}

/* Gives 0 or an errno. */
static int map_descriptor(int descriptor, mapping *map) {
    struct stat about;
    if (fstat(descriptor, &about) != 0) return errno;
    if (!S_ISREG(about.st_mode)) return S_ISDIR(about.st_mode) ? EISDIR : ESPIPE;
    if ((uintmax_t)about.st_size > PTRDIFF_MAX) return EFBIG;
    if (about.st_size == 0) return 0;
    void *data = mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data == MAP_FAILED) return errno;
    *map = (mapping){data, (size_t)about.st_size};
    return 0;
}

static qv_status map_path(const char *path, mapping *map) {
    /* Opening a named pipe would otherwise wait for its writer. */
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return qv_fail_io(path, "open it", errno);
    const int cause = map_descriptor(descriptor, map);
    close(descriptor);
    if (cause == 0) return QV_OK;
    return qv_fail_io(path, cause == ESPIPE ? "map a pipe or a device" : "map it", cause);
}

static qv_status open_path(const char *path, qv_file **file) {
    mapping *map = calloc(1, sizeof *map);
    if (!map) return QV_FAIL(QV_ERROR_MEMORY, "no memory for a file handle");
    qv_status status = map_path(path, map);
    if (status == QV_OK) {
        status = qv_file_borrow(map->data, map->bytes, unmap, map, file);
        if (status != QV_OK) prefix_path(path);
    }
    if (status == QV_OK)
        (*file)->drop_pages = drop_pages;
    else
        unmap(map);
    return status;
}
#endif

qv_status qv_file_open(const char *path, qv_file **file) {
    QV_TRY(qv_require("path", path));
    QV_TRY(qv_require("file", (const void *)file));
    return open_path(path, file);
}
