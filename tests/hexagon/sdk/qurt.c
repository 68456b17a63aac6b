/* The DSP's side of that FastRPC. It tells on standard error what the library asks of the system. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

int qurt_hvx_lock(qurt_hvx_mode_t mode) { return fprintf(stderr, "lock%d ", 64 << mode), 0; }
int qurt_hvx_unlock(void) { return fputs("unlock ", stderr), 0; }

int HAP_power_set(void *context, HAP_power_request_t *request) {
  if (request->type == HAP_power_set_HVX) fputs(request->hvx.power_up ? "on " : "off ", stderr);
  if (request->type == HAP_power_set_DCVS_v2) fputs(request->dcvs_v2.dcvs_params.target_corner ? "fast " : "idle ", stderr);
  return !context;
}

int main(void) {
  remote_handle64 handle;
  for (call request; fread(&request, sizeof request, 1, stdin);) {
    remote_buffer buffers[4];
    unsigned count = request.ins + request.outs;
    /* As when pages are mapped, a buffer keeps its place in its page, and is gone after the call. */
    for (unsigned n = 0; n < count; n++) {
      char *pages = aligned_alloc(4096, request.sizes[n] / 4096 * 4096 + 8192);
      buffers[n] = (remote_buffer){pages + request.offsets[n], request.sizes[n]};
      if (n < request.ins) fread(buffers[n].data, 1, buffers[n].size, stdin);
      else memset(buffers[n].data, 0x55, buffers[n].size);
    }
    int result = skel_invoke(&handle, request.method, buffers);
    fwrite(&result, sizeof result, 1, stdout);
    for (unsigned n = 0; n < count; n++) {
      if (n >= request.ins && !result) fwrite(buffers[n].data, 1, buffers[n].size, stdout);
      memset(buffers[n].data, 0x55, buffers[n].size);
      free((char *)buffers[n].data - request.offsets[n]);
    }
    fflush(stdout);
  }
}
