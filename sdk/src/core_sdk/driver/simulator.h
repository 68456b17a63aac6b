/* A grid of threads on one core. Each thread of a block is a coroutine, and a barrier passes the turn on. */
#define _XOPEN_SOURCE 700
#include <stdlib.h>
#include <ucontext.h>

#define SHARED static
enum { STACK_BYTES = 1 << 19 };

void KERNEL(void *const *args);

static int block_id, thread_id, block_count, finished;
static void *const *arguments;
static ucontext_t scheduler, *coroutines;

static inline void sync_threads(void) { swapcontext(&coroutines[thread_id], &scheduler); }

static void run_blocks(void) {
  for (int block = 0; block < block_count; block++) {
    block_id = block;
    KERNEL(arguments);
    sync_threads();
  }
  finished = 1;
}

/* Gives 0, or 1 if memory ran out. */
int launch(void *const *args, int blocks, int threads) {
  if (!HAS_BARRIERS) {
    for (block_id = 0; block_id < blocks; block_id++)
      for (thread_id = 0; thread_id < threads; thread_id++) KERNEL(args);
    return 0;
  }
  if (!(coroutines = malloc(threads * (sizeof(ucontext_t) + STACK_BYTES)))) return 1;
  for (thread_id = 0; thread_id < threads; thread_id++) {
    ucontext_t *own = &coroutines[thread_id];
    getcontext(own);
    own->uc_stack.ss_sp = (char *)(coroutines + threads) + (size_t)thread_id * STACK_BYTES;
    own->uc_stack.ss_size = STACK_BYTES;
    own->uc_link = &scheduler;
    makecontext(own, run_blocks, 0);
  }
  arguments = args, block_count = blocks, finished = 0;
  while (!finished)
    for (thread_id = 0; thread_id < threads; thread_id++) swapcontext(&scheduler, &coroutines[thread_id]);
  free(coroutines);
  return 0;
}
