#include "corpus.h"

#include <errno.h>
#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support.h"

enum { PASSAGE_BYTES = 2048, HELD_OUT_EVERY = 10, READ_BYTES = 1 << 16 };

static void append_file(corpus *text, const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) die("can't open %s: %s", path, strerror(errno));
    while (!feof(file)) {
        uint8_t *grown = realloc(text->text, text->bytes + READ_BYTES);
        if (!grown) die("out of memory");
        text->text = grown;
        text->bytes += fread(grown + text->bytes, 1, READ_BYTES, file);
        if (ferror(file)) die("can't read %s", path);
    }
    (void)fclose(file);
}

static void append_repository(corpus *text) {
    static const char *const patterns[] = {"docs/*.md", "core/include/quaver/*.h",
                                           "core/src/*.[ch]", "core/src/ops/*.[ch]"};
    for (size_t i = 0; i < sizeof patterns / sizeof *patterns; i++) {
        glob_t found;
        if (glob(patterns[i], 0, NULL, &found) != 0)
            die("found no %s: run this from the repository's root", patterns[i]);
        for (size_t j = 0; j < found.gl_pathc; j++) append_file(text, found.gl_pathv[j]);
        globfree(&found);
    }
}

corpus corpus_read(const char *file) {
    corpus text = {0};
    if (file)
        append_file(&text, file);
    else
        append_repository(&text);
    if (text.bytes < (size_t)PASSAGE_BYTES * HELD_OUT_EVERY)
        die("the text has %zu bytes; expected at least %d", text.bytes,
            PASSAGE_BYTES * HELD_OUT_EVERY);

    text.training = (example_set){text.text, allocate(text.bytes, sizeof(size_t)), 0};
    text.held_out =
        (example_set){text.text, allocate(text.bytes / HELD_OUT_EVERY, sizeof(size_t)), 0};
    for (size_t position = 0; position < text.bytes; position++) {
        const bool held_out = position / PASSAGE_BYTES % HELD_OUT_EVERY == HELD_OUT_EVERY - 1;
        example_set *set = held_out ? &text.held_out : &text.training;
        if (position % PASSAGE_BYTES >= WINDOW) set->positions[set->count++] = position;
    }
    return text;
}

void corpus_free(corpus *text) {
    free(text->text);
    free(text->training.positions);
    free(text->held_out.positions);
}

/* Each byte's followers are smoothed with one imagined sighting, spread as single bytes are. */
double bigram_loss(const corpus *text) {
    double (*pairs)[VOCABULARY] = allocate(VOCABULARY, sizeof *pairs);
    double as_first[VOCABULARY] = {0};
    double as_second[VOCABULARY] = {0};
    for (size_t i = 0; i < text->training.count; i++) {
        const uint8_t *next = text->text + text->training.positions[i];
        pairs[next[-1]][*next]++;
        as_first[next[-1]]++;
        as_second[*next]++;
    }
    double loss = 0;
    for (size_t i = 0; i < text->held_out.count; i++) {
        const uint8_t *next = text->text + text->held_out.positions[i];
        const double alone = (as_second[*next] + 1) / (double)(text->training.count + VOCABULARY);
        loss -= log((pairs[next[-1]][*next] + alone) / (as_first[next[-1]] + 1));
    }
    free(pairs);
    return loss / (double)text->held_out.count;
}
