/* Exported by core-compiler for ${triple}.
 *
 * A function that returns a string returns NULL if it succeeds, and otherwise what went wrong.
 */
#ifndef ${NAME}_EXPORTED_H
#define ${NAME}_EXPORTED_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ${NAME}_INPUT_COUNT ${input_count}
#define ${NAME}_OUTPUT_COUNT ${output_count}
#define ${NAME}_WEIGHTS_BYTES ${weights_bytes}
#define ${NAME}_ALIGNMENT 128
/* The threads that the target asked for, or 0 if it did not say. */
#define ${NAME}_THREADS ${threads}

/* A dense, row-major array. */
typedef struct {
  const char *name, *dtype;
  size_t bytes, rank, shape[${max_rank}];
} ${name}_tensor;

/* The inputs and then the outputs, in the order that ${name}_run takes them. */
static const ${name}_tensor ${name}_tensors[] = {
${tensors}
};

typedef struct ${name}_model ${name}_model;

/* `weights` is the content of ${name}.weights, at a multiple of ${NAME}_ALIGNMENT, and may be mapped
 * read-only. It must outlive the model. `threads` counts the caller's; with 1, none is started.
 * If ${NAME}_THREADS is 1, the object has no code for threads, and uses the caller's alone. */
const char *${name}_open(${name}_model **model, const void *weights, size_t size, int threads);

/* Each buffer lies at a multiple of ${alignment}, and no output overlaps another buffer.
 * A model serves one call at a time: to run side by side, open several on the same weights.
 * If a run fails, its outputs mean nothing. */
const char *${name}_run(${name}_model *model, const void *const inputs[], void *const outputs[]);

/* Has later runs call `hook` before each kernel and after the last. NULL turns that off. */
void ${name}_trace(${name}_model *model, void (*hook)(void *context, size_t step), void *context);

void ${name}_close(${name}_model *model);

#ifdef __cplusplus
}
#endif
#endif
