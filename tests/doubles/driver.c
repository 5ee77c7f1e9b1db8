/* A stand-in for the CUDA and HIP drivers, with FAKE_GPUS devices. Built with -DAPI=cu or -DAPI=hip.
 *
 * As on a GPU, queued work is not done until someone waits for it, and a thread needs a current context.
 * A test compiles it against NVIDIA's own cuda.h, which then checks each name and signature.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define JOIN(a, b) a##b
#define NAMED(a, b) JOIN(a, b)

#ifdef REAL_HEADER
#include REAL_HEADER
#else
typedef int CUresult, CUdevice;
typedef enum { CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20 } CUdevice_attribute;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct { char bytes[16]; } CUuuid;
typedef void (*CUhostFn)(void *);
#endif

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
enum { INVALID_CONTEXT = 201, NOT_READY = 600, MAX_ALLOCATIONS = 24, MAX_QUEUED = 64, FIRST_HANDLE = 40 };

static int ready, visible[16], visible_count;

/* CUDA_VISIBLE_DEVICES lists indexes or the starts of UUIDs, and ends at the first entry that is neither. */
static void find_devices(void) {
    int installed = getenv("FAKE_GPUS") ? atoi(getenv("FAKE_GPUS")) : 2;
    char *listed = getenv("CUDA_VISIBLE_DEVICES"), text[256];
    visible_count = 0;
    while (!listed && visible_count < installed) visible[visible_count] = visible_count, visible_count++;
    snprintf(text, sizeof text, "%s", listed ? listed : "");
    for (char *entry = strtok(text, ","); entry; entry = strtok(NULL, ",")) {
        int gpu = -1;
        if (sscanf(entry, "GPU-a%1d", &gpu) != 1) sscanf(entry, "%d", &gpu);
        if (gpu < 0 || gpu >= installed) break;
        visible[visible_count++] = gpu;
    }
}

CUresult NAMED(API, Init)(unsigned flags) {
    find_devices();
    return (ready = !flags && visible_count) ? 0 : NO_DEVICE;
}
CUresult NAMED(API, DriverGetVersion)(int *version) { *version = 12060; return 0; }
CUresult NAMED(API, COUNT)(int *found) { *found = visible_count; return ready ? 0 : NOT_INITIALIZED; }
CUresult NAMED(API, DeviceGet)(CUdevice *device, int index) {
    *device = index + FIRST_HANDLE;
    return index < visible_count ? 0 : INVALID_DEVICE;
}
CUresult NAMED(API, DeviceGetName)(char *name, int size, CUdevice device) {
    snprintf(name, size, "Double");
    return device >= FIRST_HANDLE ? 0 : INVALID_DEVICE;
}
/* FAKE_COMPUTE_MODE is 3 for exclusive-process mode. */
CUresult NAMED(API, DeviceGetAttribute)(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = getenv("FAKE_COMPUTE_MODE") ? atoi(getenv("FAKE_COMPUTE_MODE")) : 0;
    return attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE && device >= FIRST_HANDLE ? 0 : INVALID_VALUE;
}
CUresult NAMED(API, DeviceGetUuid)(CUuuid *uuid, CUdevice device) {
    if (device < FIRST_HANDLE) return INVALID_DEVICE;
    memset(uuid->bytes, 0xa0 + visible[device - FIRST_HANDLE], sizeof uuid->bytes);
    return 0;
}

struct CUctx_st { int unused; };
struct CUevent_st { double reached_ms; };
struct work { void *target; const void *source; size_t size; CUevent event; CUhostFn call; };
struct CUstream_st { struct work queued[MAX_QUEUED]; int count; };

static struct CUctx_st primary;
static __thread CUcontext current;
static struct { void *start; size_t size; } blocks[MAX_ALLOCATIONS];

static int block_at(CUdeviceptr address) {
    for (int at = 0; at < MAX_ALLOCATIONS; at++)
        if (blocks[at].start == (void *)address) return at;
    return -1;
}
static CUresult enqueue(CUstream stream, struct work work) {
    if (!current) return INVALID_CONTEXT;
    if (stream->count == MAX_QUEUED) return INVALID_VALUE;
    stream->queued[stream->count++] = work;
    return 0;
}
static CUresult copy(CUstream stream, CUdeviceptr address, void *target, const void *source, size_t size) {
    int at = block_at(address);
    if (at < 0 || !address || (blocks[at].size != size && size)) return INVALID_VALUE;
    return enqueue(stream, (struct work){target, source, size});
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = (int)error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL;
    return *name ? 0 : INVALID_VALUE;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = &primary;
    return !ready ? NOT_INITIALIZED : device >= FIRST_HANDLE ? 0 : INVALID_DEVICE;
}
CUresult cuCtxSetCurrent(CUcontext context) { current = context; return context == &primary ? 0 : INVALID_CONTEXT; }
CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    int at = block_at(0);
    if (!current || !size) return current ? INVALID_VALUE : INVALID_CONTEXT;
    if (at < 0) return OUT_OF_MEMORY;
    blocks[at].size = size;
    *address = (CUdeviceptr)(blocks[at].start = calloc(1, size));
    return 0;
}
CUresult cuMemFree_v2(CUdeviceptr address) {
    int at = block_at(address);
    if (at < 0) return INVALID_VALUE;
    free(blocks[at].start);
    blocks[at].start = NULL;
    return 0;
}
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    *stream = calloc(1, sizeof **stream);
    return current ? 0 : INVALID_CONTEXT;
}
CUresult cuStreamDestroy_v2(CUstream stream) { free(stream); return 0; }
CUresult cuEventCreate(CUevent *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return current ? 0 : INVALID_CONTEXT;
}
CUresult cuEventDestroy_v2(CUevent event) { free(event); return 0; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    event->reached_ms = 0;
    return enqueue(stream, (struct work){.event = event});
}
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    *ms = end->reached_ms - start->reached_ms;
    return start->reached_ms && end->reached_ms ? 0 : NOT_READY;
}
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
    return copy(stream, target, (void *)target, source, size);
}
CUresult cuMemcpyDtoHAsync_v2(void *target, CUdeviceptr source, size_t size, CUstream stream) {
    return copy(stream, source, target, (void *)source, size);
}
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn call, void *data) {
    return enqueue(stream, (struct work){.target = data, .call = call});
}
CUresult cuStreamSynchronize(CUstream stream) {
    struct timespec now;
    for (struct work *work = stream->queued; work < stream->queued + stream->count; work++) {
        if (work->call) work->call(work->target);
        else if (!work->event) memcpy(work->target, work->source, work->size);
        else clock_gettime(CLOCK_MONOTONIC, &now), work->event->reached_ms = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    }
    stream->count = 0;
    return 0;
}
