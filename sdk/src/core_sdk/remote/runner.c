/* Runs the model that it is linked with, for a host on its standard input and output.
 *
 * Each message is a header and `size` bytes. Numbers are little-endian 64-bit words.
 *
 *   runner  HELLO    version, words of CPU features
 *   host    OPEN     threads, seconds for a run, steps, inputs, outputs, the most bytes of each
 *   host    RUN      tensors            runner  DONE  the outputs
 *   host    FETCH    tensors            runner  DONE  the outputs of the last run
 *   host    TIME     repeats, tensors   runner  DONE  the length of each run
 *   host    PROFILE  repeats, tensors   runner  DONE  for each run, the clock at each step
 *
 * "tensors" is the bytes that are in use of each input and output, and then those of the inputs.
 *
 * In place of any answer it may send FAILED with a text, or SIGNALLED with a signal and the step
 * that was running, and then it exits. It also exits when its input ends.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>
#ifndef __wasi__
#include <signal.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#endif
#if defined __x86_64__ || defined __i386__
#include <cpuid.h>
#endif

typedef uint64_t word;
enum { VERSION = 1, ALIGNMENT = 128, HUGE_PAGE = 2 << 20 };
enum { HELLO = 1, OPEN, RUN, TIME, PROFILE, DONE, FAILED, SIGNALLED, FETCH };
struct header { word kind, size; };

/* The C API of an exported model named "model". */
const char *model_open(void **model, const void *weights, size_t size, int threads);
const char *model_run(void *model, void *const inputs[], void *const outputs[]);
void model_trace(void *model, void (*hook)(void *context, size_t step), void *context);

/* A back end may replace these two: what is counted, and a check before the model is opened. */
__attribute__((weak)) word core_clock(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (word)now.tv_sec * 1000000000 + now.tv_nsec;
}
__attribute__((weak)) const char *core_problem(void) { return NULL; }

static int channel = 1;
static volatile size_t current_step = -1;
static word *volatile ticks;

static void receive(int from, void *data, size_t size) {
  while (size) {
    ssize_t got = read(from, data, size);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) _exit(0);
    data = (char *)data + got, size -= got;
  }
}

/* One write if it can be, so that a transport makes one packet of a small message. */
static void send_parts(word kind, struct iovec *parts, size_t count) {
  struct header header = {kind, 0};
  for (size_t n = 1; n < count; n++) header.size += parts[n].iov_len;
  parts[0] = (struct iovec){&header, sizeof header};
  while (count) {
    ssize_t put = writev(channel, parts, count < 1024 ? count : 1024);
    if (put < 0 && errno == EINTR) continue;
    if (put < 0) _exit(0);
    for (; count && (size_t)put >= parts->iov_len; count--) put -= parts++->iov_len;
    if (count) parts->iov_base = (char *)parts->iov_base + put, parts->iov_len -= put;
  }
}

static void send_bytes(word kind, const void *data, size_t size) {
  send_parts(kind, (struct iovec[]){{0}, {(void *)data, size}}, 2);
}

static void check(const char *problem) {
  if (!problem) return;
  send_bytes(FAILED, problem, strlen(problem));
  _exit(1);
}

static void *allocate(word size) {
  void *memory = NULL;
  size_t alignment = size < HUGE_PAGE ? ALIGNMENT : HUGE_PAGE;
  if (size >= SIZE_MAX || posix_memalign(&memory, alignment, size + 1)) check("it is out of memory");
#ifdef __LP64__
  if (size >= HUGE_PAGE) madvise(memory, size, MADV_HUGEPAGE);
#endif
  return memory;
}

#ifdef __wasi__
/* It has no signals and one thread. The engine reports a trap, and the host keeps the time. */
#define alarm(seconds)
#define getauxval(key) 0
static void take_over(void) {}
static int cores(void) { return 1; }
#else
static void on_signal(int number) {
  static int reported;
  while (__atomic_exchange_n(&reported, 1, __ATOMIC_SEQ_CST)) pause();
  send_bytes(SIGNALLED, (word[]){number, current_step}, 2 * sizeof(word));
  _exit(1);
}

/* Catches signals. Whatever a library prints goes to standard error, and not among the messages. */
static void take_over(void) {
  static char stack[1 << 16];
  static const int numbers[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGABRT, SIGALRM};
  struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK};
  sigfillset(&action.sa_mask);
  sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
  for (size_t n = 0; n < sizeof numbers / sizeof *numbers; n++) sigaction(numbers[n], &action, NULL);
  channel = dup(1);
  dup2(2, 1);
}

static int cores(void) {
  cpu_set_t cpus;
  return sched_getaffinity(0, sizeof cpus, &cpus) ? 1 : CPU_COUNT(&cpus);
}
#endif

static void on_step(void *context, size_t step) {
  current_step = step;
  if (ticks) ticks[step] = core_clock();
}

static void say_hello(void) {
  word hello[7] = {VERSION, getauxval(AT_HWCAP), getauxval(AT_HWCAP2)};
#if defined __x86_64__ || defined __i386__
  unsigned a, b, c, d;
  if (__get_cpuid(1, &a, &b, &c, &d)) hello[1] = c;
  hello[2] = 0;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) hello[2] = b, hello[3] = c, hello[4] = d;
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d)) hello[5] = a;
  if (__get_cpuid(0x80000001, &a, &b, &c, &d)) hello[6] = c;
#endif
  send_bytes(HELLO, hello, sizeof hello);
}

static void *open_model(const char *path, int threads) {
  struct stat status;
  void *model;
  int file = open(path, O_RDONLY);
  if (file < 0 || fstat(file, &status)) check("it cannot read the weights");
  void *weights = allocate(status.st_size);
  receive(file, weights, status.st_size);
  close(file);
  check(core_problem());
  check(model_open(&model, weights, status.st_size, threads ? threads : cores()));
  model_trace(model, on_step, NULL);
  return model;
}

int main(int argc, char **argv) {
  take_over();
  say_hello();

  struct header header;
  receive(0, &header, sizeof header);
  if (argc != 2 || header.kind != OPEN) check("it was not told what to open");
  struct { word threads, seconds, steps, inputs, outputs, sizes[]; } *plan = allocate(header.size);
  receive(0, plan, header.size);
  void **buffers = allocate((plan->inputs + plan->outputs) * sizeof *buffers);
  struct iovec *parts = allocate((1 + plan->outputs) * sizeof *parts);
  for (size_t n = 0; n < plan->inputs + plan->outputs; n++) buffers[n] = allocate(plan->sizes[n]);
  word *live = allocate((plan->inputs + plan->outputs) * sizeof *live);
  void **outputs = buffers + plan->inputs;
  void *model = open_model(argv[1], plan->threads);
  send_bytes(DONE, NULL, 0);

  for (;;) {
    receive(0, &header, sizeof header);
    int timed = header.kind == TIME || header.kind == PROFILE;
    if (!timed && header.kind != RUN && header.kind != FETCH) check("it got a message that it does not know");
    word repeats = header.kind == RUN;
    if (timed) receive(0, &repeats, sizeof repeats);
    receive(0, live, (plan->inputs + plan->outputs) * sizeof *live);
    for (size_t n = 0; n < plan->inputs + plan->outputs; n++)
      if (live[n] > plan->sizes[n]) check("it got a tensor that is too large");
    for (size_t n = 0; n < plan->inputs; n++) receive(0, buffers[n], live[n]);

    word each = header.kind == PROFILE ? plan->steps + 1 : 1;
    word *times = allocate(repeats * each * sizeof *times);
    for (word n = 0; n < repeats; n++) {
      ticks = header.kind == PROFILE ? times + n * each : NULL;
      alarm(plan->seconds);
      word start = core_clock();
      check(model_run(model, buffers, outputs));
      if (!ticks) times[n] = core_clock() - start;
    }
    alarm(0);

    for (size_t n = 0; n < plan->outputs; n++)
      parts[1 + n] = (struct iovec){outputs[n], live[plan->inputs + n]};
    if (!timed) send_parts(DONE, parts, 1 + plan->outputs);
    else send_bytes(DONE, times, repeats * each * sizeof *times);
    free(times);
  }
}
