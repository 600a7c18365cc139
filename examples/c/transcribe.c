/* Transcribes speech with wav2vec2, without Python or libtorch. First run export_wav2vec2.py, and then:

       cc transcribe.c wav2vec2.o -fopenmp -lm -o transcribe    # for a CPU
       cc transcribe.c wav2vec2.o -lcuda -o transcribe          # for a GPU
       ./transcribe speech.wav
*/
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "wav2vec2.h"

static void fail(const char *what, const char *why) {
    fprintf(stderr, "%s: %s\n", what, why);
    exit(1);
}

#define CHECK(call) do { int status = (call); if (status) fail(#call, wav2vec2_message(status)); } while (0)

#if WAV2VEC2_ON_GPU
#include <cuda.h>

static void start(void) {
    CUdevice device;
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
}

static void *buffer(const void *contents, size_t bytes) {
    CUdeviceptr address;
    CHECK(cuMemAlloc(&address, bytes));
    if (contents) CHECK(cuMemcpyHtoD(address, contents, bytes));
    return (void *)address;
}

#define FETCH(to, from, bytes) CHECK(cuMemcpyDtoH(to, (CUdeviceptr)(from), bytes))
#define WHERE NULL /* the default stream */
#else
static void start(void) {}

static void *buffer(const void *contents, size_t bytes) {
    void *address = malloc(bytes);
    if (!address) fail("malloc", "out of memory");
    return contents ? memcpy(address, contents, bytes) : address;
}

#define FETCH memcpy
#define WHERE (int)sysconf(_SC_NPROCESSORS_ONLN) /* threads */
#endif

static char *read_file(const char *path, long *bytes) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END) || (*bytes = ftell(file)) < 0) fail(path, "cannot be opened");
    char *contents = malloc(*bytes);
    rewind(file);
    if (!contents || (long)fread(contents, 1, *bytes, file) != *bytes) fail(path, "cannot be read");
    fclose(file);
    return contents;
}

static const char *read_samples(const char *path, int64_t *count) {
    long bytes;
    const char *file = read_file(path, &bytes);
    int suits = 0;
    for (long at = 12; at + 8 <= bytes && !memcmp(file, "RIFF", 4);) {
        uint32_t length;
        memcpy(&length, file + at + 4, 4);
        const char *chunk = file + at + 8;
        if (length > bytes - at - 8) length = bytes - at - 8; /* A recorder that streams leaves it too large. */
        if (!memcmp(file + at, "fmt ", 4)) /* one channel, 16000 samples and 32000 bytes a second */
            suits = length >= 16 && !memcmp(chunk + 2, "\1\0\x80\x3e\0\0\0\x7d\0\0\2\0\x10\0", 14);
        if (!memcmp(file + at, "data", 4) && suits) return *count = length / 2, chunk;
        at += 8 + (long)length + length % 2;
    }
    fail(path, "is not a WAV file of 16 kHz, 16-bit mono audio");
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 2) fail("usage", "transcribe speech.wav");
    long weight_bytes;
    const char *weights = read_file("wav2vec2.weights", &weight_bytes);
    if (weight_bytes != WAV2VEC2_WEIGHT_BYTES) fail("wav2vec2.weights", "is truncated, or of another model");
    wav2vec2_sizes sizes;
    const char *samples = read_samples(argv[1], &sizes.in_samples_shape_0);

    start();
    wav2vec2_code code;
    wav2vec2_plan plan;
    CHECK(wav2vec2_open(&code));
    CHECK(wav2vec2_plan_for(&sizes, &plan));
    wav2vec2_buffers buffers = {
        .weights = buffer(weights, weight_bytes),
        .workspace = buffer(NULL, plan.workspace_bytes),
        .workspace_bytes = plan.workspace_bytes,
        .in_samples = buffer(samples, plan.in_samples.bytes),
        .out = buffer(NULL, plan.out.bytes),
    };
    CHECK(wav2vec2_run(&code, &sizes, &buffers, WHERE));
    int64_t *letters = malloc(plan.out.bytes);
    FETCH(letters, buffers.out, plan.out.bytes);

    /* A letter lasts for several frames, and the first four tokens are no letters. */
    for (int64_t n = 0; n < plan.out.shape[0]; n++)
        if (letters[n] > 3 && (n == 0 || letters[n] != letters[n - 1]))
            putchar(" ETAONIHSRDLUMWCFGYPBVK'XJQZ"[letters[n] - 4]);
    putchar('\n');
    return wav2vec2_close(&code);
}
