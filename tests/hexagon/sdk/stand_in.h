/* What an export uses of the Hexagon SDK's headers, declared as they declare it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef int AEEResult;
enum { AEE_SUCCESS, AEE_EFAILED, AEE_ENOMEMORY, AEE_EBADPARM = 14, AEE_ECONNRESET = 104 };

typedef uint64_t remote_handle64;
typedef struct { void *data; uint32_t size; } remote_buffer;
#define CDSP_DOMAIN "&_dom=cdsp"
enum { CDSP_DOMAIN_ID = 3, FASTRPC_THREAD_PARAMS = 1, DSPRPC_CONTROL_UNSIGNED_MODULE = 2 };
enum { DSPRPC_GET_DSP_INFO = 2, ARCH_VER = 6 };
struct remote_dsp_capability { uint32_t domain, attribute_ID, capability; };
struct remote_rpc_control_unsigned_module { int domain, enable; };
struct remote_rpc_thread_params { int domain, prio, stack_size; };
int remote_handle_control(uint32_t request, void *data, uint32_t size);
int remote_session_control(uint32_t request, void *data, uint32_t size);
int remote_handle64_open(const char *uri, remote_handle64 *handle);
int remote_handle64_close(remote_handle64 handle);

enum { RPCMEM_DEFAULT_FLAGS = 1, RPCMEM_HEAP_ID_SYSTEM = 25 };
void *rpcmem_alloc(int heap, uint32_t flags, int size);
void rpcmem_free(void *memory);

typedef enum { QURT_HVX_MODE_64B, QURT_HVX_MODE_128B } qurt_hvx_mode_t;
int qurt_hvx_lock(qurt_hvx_mode_t mode);
int qurt_hvx_unlock(void);

typedef enum { HAP_DCVS_VCORNER_DISABLE, HAP_DCVS_VCORNER_TURBO = 6 } HAP_dcvs_voltage_corner_t;
typedef struct {
  enum { HAP_power_set_HVX = 2, HAP_power_set_apptype, HAP_power_set_DCVS_v2 = 7 } type;
  union {
    struct { unsigned char power_up; } hvx;
    enum { HAP_POWER_COMPUTE_CLIENT_CLASS = 4 } apptype;
    struct {
      unsigned char dcvs_enable;
      enum { HAP_DCVS_V2_POWER_SAVER_MODE = 4, HAP_DCVS_V2_PERFORMANCE_MODE = 16 } dcvs_option;
      unsigned char set_latency;
      uint32_t latency;
      unsigned char set_dcvs_params;
      struct { HAP_dcvs_voltage_corner_t target_corner, min_corner, max_corner; } dcvs_params;
    } dcvs_v2;
  };
} HAP_power_request_t;
int HAP_power_set(void *context, HAP_power_request_t *request);

/* The stand-in's own. A call is these words, and then the bytes of each buffer that goes in. */
typedef struct { uint32_t method, ins, outs, sizes[4], offsets[4]; } call;
int invoke(remote_handle64 handle, int method, int ins, int outs, remote_buffer *buffers);
int skel_invoke(remote_handle64 *handle, int method, remote_buffer *buffers);
