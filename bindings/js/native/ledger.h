/* The live handles of one Node environment. JavaScript gets no turn when a worker is terminated,
 * and the library's memory is the process's, so what is left is freed from here. */
#ifndef QV_JS_LEDGER_H
#define QV_JS_LEDGER_H

#include "bridge.h"

/* NULL if memory ran out. The caller is its first user. */
js_owner *js_ledger_create(void);

/* Only on the environment's thread. The last release destroys the handles that are left. */
void js_ledger_retain(js_owner *owner);
void js_ledger_release(js_owner *owner);

#endif
