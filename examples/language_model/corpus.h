/* The text to learn, split into training and held-out examples. */
#ifndef LANGUAGE_MODEL_CORPUS_H
#define LANGUAGE_MODEL_CORPUS_H

#include <stddef.h>
#include <stdint.h>

enum { VOCABULARY = 256, WINDOW = 8 };

/* An example is a position: the byte there is to be predicted from the WINDOW before it. */
typedef struct example_set {
    const uint8_t *text;
    size_t *positions;
    size_t count;
} example_set;

/* Every tenth passage is held out. No example crosses from one passage into another, so the two
 * sets share no byte. */
typedef struct corpus {
    uint8_t *text;
    size_t bytes;
    example_set training, held_out;
} corpus;

/* Reads `file` or, if that is NULL, Quaver's docs and core sources below the current folder. */
corpus corpus_read(const char *file);
void corpus_free(corpus *text);

/* The held-out loss, in nats a byte, of predicting from the previous byte alone. */
double bigram_loss(const corpus *text);

#endif
