// A stand-in for libamdhip64 on host memory, under the real hip-python. It checks how it is called.
//
// A launch must match the code object's own description of its arguments. Only `add_scalar`, the contract tests'
// kernel, computes anything. Work runs when its stream is waited for, as late as a GPU might run it.
// After a launch, a wait reads the file that HIP_STUB_CONTROL names: "fault" fails it and every later one, and
// "hang" blocks it for as long as the file says so.
// HIP_STUB_DEVICES, HIP_STUB_ARCHITECTURE and HIP_STUB_VERSION change what it reports of itself.
#define _GNU_SOURCE
#include <hip/hip_runtime_api.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) \
    if (!(condition)) return fprintf(stderr, "%s: %s is false\n", __func__, #condition), hipErrorInvalidValue
#define TOTAL_BYTES (4ul << 30)

typedef struct Work {
    enum { COPY, FILL, LAUNCH, ADD_SCALAR, MARK } kind;
    void *to;
    const void *from;
    size_t count;
    int64_t value;
    struct Work *next;
} Work;
typedef struct { Work *first, *last; } Queue;

struct ihipStream_t { Queue pending, *capture; };
struct ihipEvent_t { hipStream_t stream; double milliseconds; };
struct ihipModule_t { char name[128]; size_t argument_bytes, most_threads; };

static __thread int selected;
static int faulted;

static void append(Queue *queue, Work work) {
    Work *copy = memcpy(malloc(sizeof work), &work, sizeof work);
    copy->next = NULL;
    queue->last = *(queue->last ? &queue->last->next : &queue->first) = copy;
}

static int take(Queue *queue, Work *work) {
    if (!queue->first) return 0;
    *work = *queue->first;
    free(queue->first);
    if (!(queue->first = work->next)) queue->last = NULL;
    return 1;
}

static hipError_t enqueue(hipStream_t stream, Work work) {
    REQUIRE(selected && stream);
    append(stream->capture ? stream->capture : &stream->pending, work);
    return faulted ? hipErrorIllegalAddress : hipSuccess;
}

static int told(const char *order) {
    char text[16] = "";
    FILE *file = getenv("HIP_STUB_CONTROL") ? fopen(getenv("HIP_STUB_CONTROL"), "r") : NULL;
    if (file) fgets(text, sizeof text, file), fclose(file);
    return !strncmp(text, order, strlen(order));
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    REQUIRE(selected && stream && !stream->capture);
    for (Work work; take(&stream->pending, &work);) {
        if (work.kind == COPY) memcpy(work.to, work.from, work.count);
        if (work.kind == FILL) memset(work.to, work.value, work.count);
        if (work.kind == ADD_SCALAR)
            for (size_t i = 0; i < work.count; i++) ((int64_t *)work.to)[i] = ((int64_t *)work.from)[i] + work.value;
        if (work.kind == ADD_SCALAR || work.kind == LAUNCH) {
            while (told("hang")) usleep(10000);
            faulted |= told("fault");
        }
        if (work.kind == MARK) {
            struct timespec now;
            clock_gettime(CLOCK_MONOTONIC, &now);
            ((hipEvent_t)work.to)->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
        }
    }
    return faulted ? hipErrorIllegalAddress : hipSuccess;
}

#define SETTING(name, fallback) (getenv("HIP_STUB_" name) ?: fallback)
#define DEVICES atoi(SETTING("DEVICES", "1"))

hipError_t hipRuntimeGetVersion(int *version) { return *version = atoi(SETTING("VERSION", "71500000")), hipSuccess; }
hipError_t hipGetDeviceCount(int *count) { return (*count = DEVICES) ? hipSuccess : hipErrorNoDevice; }
hipError_t hipSetDevice(int index) { REQUIRE(index >= 0 && index < DEVICES); return selected = 1, hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int index) {
    strcpy(properties->name, "Stub");
    strcpy(properties->gcnArchName, SETTING("ARCHITECTURE", "gfx942:sramecc+:xnack-"));
    return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *free, size_t *total) { return *free = *total = TOTAL_BYTES, hipSuccess; }
hipError_t hipMalloc(void **address, size_t size) {
    REQUIRE(selected && size);
    return size > TOTAL_BYTES || posix_memalign(address, 256, size) ? hipErrorOutOfMemory : hipSuccess;
}
hipError_t hipFree(void *address) { return free(address), hipSuccess; }
hipError_t hipHostRegister(void *address, size_t size, unsigned flags) {
    REQUIRE(selected && address && size && flags == (hipHostRegisterPortable | hipHostRegisterMapped));
    return hipSuccess;
}
hipError_t hipHostGetDevicePointer(void **mapped, void *address, unsigned flags) {
    REQUIRE(flags == 0);
    return *mapped = address, hipSuccess;
}
hipError_t hipHostUnregister(void *address) { return hipSuccess; }

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
    REQUIRE(selected && flags == hipStreamNonBlocking);
    return *stream = calloc(1, sizeof **stream), hipSuccess;
}
hipError_t hipStreamDestroy(hipStream_t stream) { return hipStreamSynchronize(stream), free(stream), hipSuccess; }
hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind kind, hipStream_t stream) {
    REQUIRE(kind == hipMemcpyDefault);
    return enqueue(stream, (Work){COPY, to, from, size});
}
hipError_t hipMemsetAsync(void *to, int byte, size_t size, hipStream_t stream) {
    return enqueue(stream, (Work){FILL, to, NULL, size, byte});
}

// The code object's note is MessagePack. This reads the unsigned integer after a key.
static size_t number_after(const unsigned char *at, const char *key) {
    at += strlen(key);
    return *at < 0x80 ? *at : *at == 0xcc ? at[1] : at[1] << 8 | at[2];
}

hipError_t hipModuleLoadData(hipModule_t *module, const void *image) {
    REQUIRE(selected);
    if (memcmp(image, "\177ELF", 4) || ((uint16_t *)image)[9] != 224) return hipErrorInvalidImage;  // EM_AMDGPU
    const unsigned char *note = memmem(image, ((uint64_t *)image)[5], "AMDGPU\0", 8);  // before the section headers
    const unsigned char *end = note + 8 + ((uint32_t *)note)[-2], *at;
#define FIND(start, key) ((const unsigned char *)memmem(start, end - (start), key, strlen(key)))
    if (!FIND(note, "gfx942")) return hipErrorNoBinaryForGpu;
    *module = calloc(1, sizeof **module);
    (*module)->most_threads = number_after(FIND(note, ".max_flat_workgroup_size"), ".max_flat_workgroup_size");
    for (at = note; (at = FIND(at + 1, ".offset")) && FIND(at, ".value_kind");) {
        if (!memcmp(FIND(at, ".value_kind") + 12, "hidden", 6)) break;  // the runtime fills those
        (*module)->argument_bytes = number_after(at, ".offset") + number_after(FIND(at, ".size"), ".size");
    }
    at = FIND(note, ".symbol") + 7;
    at += *at == 0xd9 ? 2 : 1;
    memcpy((*module)->name, at, FIND(at, ".kd") - at);
    return hipSuccess;
}
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
    return *function = (hipFunction_t)module, strcmp(name, module->name) ? hipErrorNotFound : hipSuccess;
}
hipError_t hipModuleUnload(hipModule_t module) { return free(module), hipSuccess; }

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                                 unsigned block_y, unsigned block_z, unsigned shared, hipStream_t stream,
                                 void **parameters, void **extra) {
    hipModule_t module = (hipModule_t)function;
    REQUIRE(x && y && z && (uint64_t)x * block_x <= UINT32_MAX && y < 65536 && z < 65536);
    REQUIRE(block_x && block_x <= module->most_threads && block_y == 1 && block_z == 1 && shared <= 65536);
    REQUIRE(!parameters && extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE);
    REQUIRE(extra[4] == HIP_LAUNCH_PARAM_END && *(size_t *)extra[3] == module->argument_bytes);
    if (strcmp(module->name, "add_scalar")) return enqueue(stream, (Work){LAUNCH});
    struct { void *x, *y; int32_t count; int64_t scalar; void *scratch, *profile; } *arguments = extra[1];
    REQUIRE(sizeof *arguments == module->argument_bytes && block_x == module->most_threads);
    REQUIRE(x == (arguments->count + 127) / 128 && !arguments->scratch && !arguments->profile);
    return enqueue(stream, (Work){ADD_SCALAR, arguments->y, arguments->x, arguments->count, arguments->scalar});
}

hipError_t hipEventCreate(hipEvent_t *event) { return *event = calloc(1, sizeof **event), hipSuccess; }
hipError_t hipEventDestroy(hipEvent_t event) { return free(event), hipSuccess; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    *event = (struct ihipEvent_t){stream};
    return enqueue(stream, (Work){MARK, event});
}
hipError_t hipEventSynchronize(hipEvent_t event) { return hipStreamSynchronize(event->stream); }
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t end) {
    *milliseconds = end->milliseconds - start->milliseconds;
    return start->milliseconds && end->milliseconds ? hipSuccess : hipErrorNotReady;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    REQUIRE(!stream->capture && mode == hipStreamCaptureModeThreadLocal);
    return stream->capture = calloc(1, sizeof(Queue)), hipSuccess;
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    REQUIRE(stream->capture);
    return *graph = (hipGraph_t)stream->capture, stream->capture = NULL, hipSuccess;
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *executable, hipGraph_t graph, unsigned long long flags) {
    Queue *queue = calloc(1, sizeof *queue);
    for (Work *work = ((Queue *)graph)->first; work; work = work->next) append(queue, *work);
    return *executable = (hipGraphExec_t)queue, hipSuccess;
}
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
    hipError_t status = hipSuccess;
    for (Work *work = ((Queue *)executable)->first; work && !status; work = work->next) status = enqueue(stream, *work);
    return status;
}
hipError_t hipGraphDestroy(hipGraph_t graph) {
    for (Work work; take((Queue *)graph, &work);) continue;
    return free(graph), hipSuccess;
}
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return hipGraphDestroy((hipGraph_t)executable); }
