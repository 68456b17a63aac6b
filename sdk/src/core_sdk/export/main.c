/* Runs the model once, on raw arrays in files.
 *
 *   cc main.c ${name}.o -lm -pthread -o ${name}_example
 *   ./${name}_example ${name}.weights INPUT... OUTPUT...
 */
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "${name}.h"

enum { INPUTS = ${NAME}_INPUT_COUNT, TENSORS = INPUTS + ${NAME}_OUTPUT_COUNT };

static void check(const char *problem) {
  if (!problem) return;
  fprintf(stderr, "%s\n", problem);
  exit(1);
}

static void *allocate(size_t size) {
  void *memory = NULL;
  size_t huge = 2 << 20, alignment = size < huge ? ${NAME}_ALIGNMENT : huge;
  if (posix_memalign(&memory, alignment, size + 1)) check("there is not enough memory");
#ifdef MADV_HUGEPAGE /* Large weights are read faster from huge pages. */
  if (size >= huge) madvise(memory, size, MADV_HUGEPAGE);
#endif
  return memory;
}

static void *load(const char *path, size_t size) {
  void *data = allocate(size);
  FILE *file = fopen(path, "rb");
  if (!file || fread(data, 1, size + 1, file) != size) {
    fprintf(stderr, "%s must be a file of %zu bytes\n", path, size);
    exit(1);
  }
  fclose(file);
  return data;
}

static void save(const char *path, const void *data, size_t size) {
  FILE *file = fopen(path, "wb");
  if (!file || fwrite(data, 1, size, file) != size || fclose(file)) {
    perror(path);
    exit(1);
  }
}

int main(int argc, char **argv) {
  const ${name}_tensor *tensors = ${name}_tensors;
  if (argc != 2 + TENSORS) {
    fprintf(stderr, "usage: %s ${name}.weights, and then a file for each of these:\n", argv[0]);
    for (int n = 0; n < TENSORS; n++)
      fprintf(stderr, "  %s %s: %zu bytes of %s\n", n < INPUTS ? "input" : "output", tensors[n].name,
              tensors[n].bytes, tensors[n].dtype);
    return 2;
  }

  void *weights = load(argv[1], ${NAME}_WEIGHTS_BYTES), *buffers[TENSORS];
  for (int n = 0; n < TENSORS; n++)
    buffers[n] = n < INPUTS ? load(argv[2 + n], tensors[n].bytes) : allocate(tensors[n].bytes);

  ${name}_model *model;
  int threads = ${NAME}_THREADS ? ${NAME}_THREADS : (int)sysconf(_SC_NPROCESSORS_ONLN);
  check(${name}_open(&model, weights, ${NAME}_WEIGHTS_BYTES, threads));
  check(${name}_run(model, (const void *const *)buffers, buffers + INPUTS));
  ${name}_close(model);

  for (int n = INPUTS; n < TENSORS; n++) save(argv[2 + n], buffers[n], tensors[n].bytes);
  for (int n = 0; n < TENSORS; n++) free(buffers[n]);
  free(weights);
  return 0;
}
