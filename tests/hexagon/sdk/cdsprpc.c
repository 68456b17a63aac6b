/* The phone's side of a FastRPC that runs the DSP's library under qemu, at the end of a socket pair. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stand_in.h"

static int is_unsigned, blocks;

void *rpcmem_alloc(int heap, uint32_t flags, int size) {
  return blocks++, aligned_alloc(4096, (size + 4095) / 4096 * 4096);
}

void rpcmem_free(void *memory) { blocks--, free(memory); }

__attribute__((destructor)) static void report(void) {
  if (blocks) fprintf(stderr, "%d shared blocks were never freed\n", blocks);
}

int remote_handle_control(uint32_t request, void *data, uint32_t size) {
  ((struct remote_dsp_capability *)data)->capability = strtol(getenv("DSP_VERSION"), NULL, 16);
  return 0;
}

int remote_session_control(uint32_t request, void *data, uint32_t size) {
  if (request == DSPRPC_CONTROL_UNSIGNED_MODULE)
    is_unsigned = ((struct remote_rpc_control_unsigned_module *)data)->enable;
  return 0;
}

int invoke(remote_handle64 handle, int method, int ins, int outs, remote_buffer *buffers) {
  call request = {method, ins, outs};
  int socket = (int)handle, result;
  for (int n = 0; n < ins + outs; n++)
    request.sizes[n] = buffers[n].size, request.offsets[n] = (uintptr_t)buffers[n].data % 4096;
  send(socket, &request, sizeof request, MSG_NOSIGNAL);
  for (int n = 0; n < ins; n++) send(socket, buffers[n].data, buffers[n].size, MSG_NOSIGNAL);
  if (recv(socket, &result, sizeof result, MSG_WAITALL) != sizeof result) return AEE_ECONNRESET;
  for (int n = ins; n < ins + outs && !result; n++) recv(socket, buffers[n].data, buffers[n].size, MSG_WAITALL);
  return result;
}

int remote_handle64_open(const char *uri, remote_handle64 *handle) {
  char name[256], path[4096];
  int ends[2];
  if (!is_unsigned || !strstr(uri, CDSP_DOMAIN) || sscanf(uri, "file:///%255[^?]", name) != 1) return AEE_EFAILED;
  snprintf(path, sizeof path, "%s/%s", getenv("ADSP_LIBRARY_PATH"), name);
  if (access(path, R_OK) || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return 0x80000406;
  if (!fork()) {
    dup2(ends[1], 0), dup2(ends[1], 1);
    execl(getenv("QEMU"), "qemu", "-cpu", "v67", path, NULL);
    _exit(1);
  }
  close(ends[1]);
  return invoke(*handle = ends[0], 0, 0, 0, NULL);
}

int remote_handle64_close(remote_handle64 handle) {
  int result = invoke(handle, 1, 0, 0, NULL);
  close((int)handle);
  wait(NULL);
  return result;
}
