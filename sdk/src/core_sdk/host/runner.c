/* Runs a plan's steps in order. Threads claim runs of tasks, and wait only for the work itself. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

typedef struct {
  void (*kernel)(void *const *args, int64_t begin, int64_t end);
  int64_t first_arg, tasks;
  _Atomic int64_t claimed, done;
  int64_t finished_ns;
} Step;

typedef struct {
  Step *steps;
  int64_t count, threads;
  void *const *args;
} Run;

static void *work(void *shared) {
  const Run *run = shared;
  for (Step *step = run->steps; step < run->steps + run->count; step++) {
    int64_t share = step->tasks / (run->threads * 8) + 1, begin;
    while ((begin = atomic_fetch_add(&step->claimed, share)) < step->tasks) {
      int64_t length = step->tasks - begin < share ? step->tasks - begin : share;
      step->kernel(run->args + step->first_arg, begin, begin + length);
      if (atomic_fetch_add(&step->done, length) + length == step->tasks) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        step->finished_ns = now.tv_sec * 1000000000LL + now.tv_nsec;
      }
    }
    while (atomic_load(&step->done) < step->tasks) sched_yield();
  }
  return 0;
}

void core_run(Step *steps, int64_t count, void *const *args, int64_t threads) {
  Run run = {steps, count, threads, args};
  pthread_t helpers[threads];
  int64_t started = 0;
  while (started < threads - 1 && !pthread_create(&helpers[started], 0, work, &run)) started++;
  work(&run);
  while (started) pthread_join(helpers[--started], 0);
}
