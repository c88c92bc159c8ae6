/* How many threads this process can keep running. */
#ifndef QV_CPU_RUNTIME_PROCESSORS_H
#define QV_CPU_RUNTIME_PROCESSORS_H

#include <stdint.h>

/* The processors in the affinity mask, or the cgroup quota if that is less; at least 1. */
int32_t qv_usable_processors(void);

/* The tightest CPU quota, rounded up to whole processors, on the cgroups (v1 or v2) that the file
 * `membership` lists and on their parents, under the mount point `root`. INT32_MAX if none. */
int32_t qv_cgroup_processors(const char *membership, const char *root);

#endif
