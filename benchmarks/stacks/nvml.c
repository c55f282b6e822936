/* Stands in for NVIDIA's driver library, below the real nvidia-ml-py.
   STAND_IN_GPUS has a letter for each GPU: i is idle, p has a process, m has memory in use, x is lost. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;
enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };

static const char *gpus(void) { const char *text = getenv("STAND_IN_GPUS"); return text ? text : ""; }
static char state(void *handle) { return gpus()[(size_t)handle - 1]; }

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = strlen(gpus()); return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    *handle = (void *)((size_t)index + 1);
    return SUCCESS;
}
int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-stand-in-%zu", (size_t)handle - 1);
    return SUCCESS;
}
int nvmlDeviceGetMemoryInfo_v2(void *handle, Memory *memory) {
    memory->total = 80ULL << 30;
    memory->reserved = 2ULL << 30;
    memory->used = state(handle) == 'm' ? 40ULL << 30 : 0;
    memory->free = memory->total - memory->reserved - memory->used;
    return state(handle) == 'x' ? GPU_IS_LOST : SUCCESS;
}
int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, void *processes) {
    *count = state(handle) == 'p';
    return *count && !processes ? INSUFFICIENT_SIZE : SUCCESS;
}
