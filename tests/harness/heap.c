/* Rewrites the library's table of imports. Unlike a malloc of our own, that leaves other code
 * alone and works under the sanitizers. */
#include "harness.h"

static bool sparing;

void spare_requests(bool spared) {
    sparing = spared;
}

#if defined(__GLIBC__) && defined(__LP64__)
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

static heap_use use;

static bool granted(void) {
    if (sparing || use.requests++ != use.fail_at) return true;
    errno = ENOMEM;
    return false;
}

static void *counted(void *block, int sign) {
    use.live_blocks += block ? sign : 0;
    use.live_bytes += sign * (int64_t)malloc_usable_size(block);
    return block;
}

static void *watched_malloc(size_t bytes) {
    return granted() ? counted(malloc(bytes), 1) : NULL;
}

static void *watched_calloc(size_t count, size_t bytes) {
    return granted() ? counted(calloc(count, bytes), 1) : NULL;
}

static void *watched_realloc(void *block, size_t bytes) {
    return granted() ? counted(realloc(counted(block, -1), bytes), 1) : NULL;
}

static char *watched_strndup(const char *text, size_t length) {
    return granted() ? counted(strndup(text, length), 1) : NULL;
}

static int watched_posix_memalign(void **block, size_t alignment, size_t bytes) {
    const int error = granted() ? posix_memalign(block, alignment, bytes) : ENOMEM;
    if (!error) counted(*block, 1);
    return error;
}

static void watched_free(void *block) {
    free(counted(block, -1));
}

typedef void (*function)(void);

static const struct {
    const char *name;
    function watched; /* NULL: the library doesn't use it so far */
} imports[] = {
    {"malloc", (function)watched_malloc},
    {"calloc", (function)watched_calloc},
    {"realloc", (function)watched_realloc},
    {"strndup", (function)watched_strndup},
    {"posix_memalign", (function)watched_posix_memalign},
    {"free", (function)watched_free},
    {"aligned_alloc", NULL},
    {"reallocarray", NULL},
    {"strdup", NULL},
    {"asprintf", NULL},
};

typedef struct redirection {
    function *slot, original;
} redirection;

static void restore(void *object) {
    const redirection *r = object;
    *r->slot = r->original;
}

static void redirect(const char *name, char *slot) {
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < COUNT(imports); i++) {
        if (strcmp(name, imports[i].name) != 0) continue;
        if (!imports[i].watched) abandon_test("the library uses %s, which isn't watched", name);
        if (mprotect(slot - (uintptr_t)slot % page, page, PROT_READ | PROT_WRITE) != 0)
            abandon_test("the library's imports can't be written");
        redirection *r = allocate_zeroed(1, sizeof *r);
        r->slot = (function *)(void *)slot;
        r->original = *r->slot;
        defer(restore, r);
        *r->slot = imports[i].watched;
    }
}

static uintptr_t dynamic_entry(const struct link_map *library, int tag) {
    const Elf64_Dyn *entry = library->l_ld;
    while (entry->d_tag != tag && entry->d_tag != DT_NULL) entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* NOLINTBEGIN(performance-no-int-to-ptr): ELF holds addresses as numbers */
heap_use *watch_heap(void) {
    static const int tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    Dl_info found;
    struct link_map *library;
    if (!dladdr1(qv_version(), &found, (void **)&library, RTLD_DL_LINKMAP) ||
        !strstr(found.dli_fname, "libquaver"))
        return NULL;
    const Elf64_Sym *symbols = (const void *)dynamic_entry(library, DT_SYMTAB);
    const char *names = (const void *)dynamic_entry(library, DT_STRTAB);
    if (!symbols || !names) return NULL;
    for (size_t t = 0; t < COUNT(tables); t++) {
        const Elf64_Rela *entries = (const void *)dynamic_entry(library, tables[t][0]);
        if (!entries) continue;
        for (size_t i = 0; i < dynamic_entry(library, tables[t][1]) / sizeof *entries; i++)
            redirect(names + symbols[ELF64_R_SYM(entries[i].r_info)].st_name,
                     (char *)(library->l_addr + entries[i].r_offset));
    }
    use = (heap_use){.fail_at = -1};
    return &use;
}
/* NOLINTEND(performance-no-int-to-ptr) */
#else
heap_use *watch_heap(void) {
    return NULL;
}
#endif
