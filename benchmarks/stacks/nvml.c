/* Stands in for NVIDIA's driver library, below the real nvidia-ml-py.
   Every call reads the file STAND_IN_GPUS names. It has a line for each GPU: a letter, then process ids.

   i idle          m memory in use   l under load    s small (16 GiB)   t queries time out
   x lost          h gives no handle u unified memory                   g split by MIG in two
   c the count fails, if it is the first   n the handle times out       r the memory query times out */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long Bytes;
typedef struct { unsigned version; Bytes total, reserved, free, used; } Memory;
typedef struct { unsigned pid; Bytes memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { char state; unsigned count, pids[8]; } Gpu;
enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, GPU_IS_LOST = 15 };

/* A handle is the GPU's index plus 1, plus 256 times the number of its MIG instance. */
static unsigned index_of(void *handle) { return (size_t)handle % 256 - 1; }
static unsigned instance_of(void *handle) { return (size_t)handle / 256; }

static Gpu read_gpu(unsigned index) {
    Gpu gpu = {0};
    char line[256], *rest = line + 1;
    FILE *file = fopen(getenv("STAND_IN_GPUS"), "r");
    for (unsigned at = 0; file && fgets(line, sizeof line, file); at++)
        if (at == index) {
            gpu.state = line[0];
            while (gpu.count < 8 && (gpu.pids[gpu.count] = strtoul(rest, &rest, 10))) gpu.count++;
        }
    if (file) fclose(file);
    return gpu;
}
static char state(void *handle) { return read_gpu(index_of(handle)).state; }
static int health(void *handle) { return state(handle) == 'x' ? GPU_IS_LOST : state(handle) == 't' ? TIMEOUT : SUCCESS; }

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
#ifdef OLD_DRIVER
/* It is then libcuda too, as far as the CUDA runtime gets with a driver that is too old for it. */
int cuInit(unsigned flags) { return SUCCESS; }
int cuDriverGetVersion(int *version) { *version = 11040; return SUCCESS; }
#define DRIVER "470.256.02"
#else
#define DRIVER "0.0"
#endif
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, DRIVER); return SUCCESS; }
int nvmlDeviceGetName(void *handle, char *text, unsigned size) { snprintf(text, size, "Stand-in"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; read_gpu(*count).state; ++*count) {}
    return read_gpu(0).state == 'c' ? TIMEOUT : SUCCESS;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)((size_t)index + 1);
    return state(*handle) == 'h' ? GPU_IS_LOST : state(*handle) == 'n' ? TIMEOUT : SUCCESS;
}
int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    snprintf(uuid, size, instance_of(handle) ? "MIG-stand-in-%u-%u" : "GPU-stand-in-%u", index_of(handle), instance_of(handle));
    return SUCCESS;
}
int nvmlDeviceGetMemoryInfo_v2(void *handle, Memory *memory) {
    memory->total = (state(handle) == 's' ? 16ULL : 80ULL) << 30;
    memory->reserved = 2ULL << 30;
    memory->used = state(handle) == 'm' ? 40ULL << 30 : 0;
    memory->free = memory->total - memory->reserved - memory->used;
    return state(handle) == 'u' ? NOT_SUPPORTED : state(handle) == 'r' ? TIMEOUT : health(handle);
}
int nvmlDeviceGetMemoryInfo(void *handle, void *memory) { return NOT_SUPPORTED; }
int nvmlDeviceGetUtilizationRates(void *handle, unsigned *rates) {
    rates[0] = state(handle) == 'l' ? 90 : 0;
    return state(handle) == 'g' ? NOT_SUPPORTED : health(handle);
}
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, Process *processes) {
    Gpu gpu = read_gpu(index_of(handle));
    unsigned room = *count;
    if (health(handle)) return health(handle);
    if ((*count = gpu.count) > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < gpu.count; at++) processes[at] = (Process){gpu.pids[at], 512 << 20};
    return SUCCESS;
}
int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return state(handle) == 'g' ? SUCCESS : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) { *count = 7; return SUCCESS; }
int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned slot, void **instance) {
    *instance = (void *)((size_t)handle + 256 * (slot + 1));
    return slot < 2 ? SUCCESS : NOT_FOUND;
}
