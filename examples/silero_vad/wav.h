/* Reads a WAV file of 16-bit mono samples from front to back, so it may be a pipe. */

#include <errno.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { FILE *file; const char *path; int64_t samples_left; /* negative if unknown */ } wav;

static _Noreturn __attribute__((format(printf, 1, 2))) void quit(const char *format, ...) {
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    exit(2);
}

static FILE *open_file(const char *path) {
    FILE *file = strcmp(path, "-") ? fopen(path, "rb") : stdin;
    if (!file) quit("cannot open %s: %s", path, strerror(errno));
    return file;
}

static bool read_bytes(const wav *audio, uint8_t *bytes, size_t count) {
    if (fread(bytes, 1, count, audio->file) == count) return true;
    if (ferror(audio->file)) quit("cannot read %s: %s", audio->path, strerror(errno));
    return false;
}

static unsigned u16(const uint8_t *at) { return at[0] | (unsigned)at[1] << 8; }
static uint32_t u32(const uint8_t *at) { return u16(at) | (uint32_t)u16(at + 2) << 16; }

/* Stops at the first sample. */
static wav open_wav(const char *path, unsigned rate) {
    enum { PCM = 1, EXTENSIBLE = 0xFFFE };
    wav audio = {open_file(path), path, 0};
    uint8_t head[12], format[26] = {0}, byte;
    if (!read_bytes(&audio, head, 12) || memcmp(head + 8, "WAVE", 4)) quit("%s is not a WAV file", path);
    if (memcmp(head, "RIFF", 4)) quit("%s is a WAV file of the kind %.4s; convert it to RIFF", path, (const char *)head);
    for (;;) {
        if (!read_bytes(&audio, head, 8)) quit("%s ends before its samples", path);
        if (!memcmp(head, "data", 4)) break;
        const uint64_t size = u32(head + 4); /* a chunk of odd size is padded */
        for (uint64_t at = 0; at < size + size % 2 && read_bytes(&audio, &byte, 1); at++)
            if (!memcmp(head, "fmt ", 4) && at < sizeof format) format[at] = byte;
    }
    const unsigned type = u16(format) == EXTENSIBLE ? u16(format + 24) : u16(format), channels = u16(format + 2);
    const unsigned found_rate = u32(format + 4), bits = u16(format + 14);
    if (!type) quit("%s has no format before its samples", path);
    if (type != PCM) quit("%s has floats or compressed samples (format %u); convert it to 16-bit PCM", path, type);
    if (bits != 16) quit("%s has %u-bit samples; convert it to 16-bit PCM", path, bits);
    if (channels != 1) quit("%s has %u channels; convert it to mono", path, channels);
    if (found_rate != rate) quit("%s has a sample rate of %u Hz; convert it to %u Hz", path, found_rate, rate);
    /* A program that writes to a pipe cannot know the size, and gives 0, or about 2 GiB or more. */
    const uint32_t size = u32(head + 4);
    audio.samples_left = size == 0 || size >= 0x7FFF0000 ? -1 : (int64_t)size / 2;
    return audio;
}

/* Fills all `count` samples, with zeros after the end, and returns how many came from the file. */
static int read_wav(wav *audio, float *samples, int count) {
    int done = 0;
    for (uint8_t pair[2]; done < count && audio->samples_left && read_bytes(audio, pair, 2); audio->samples_left--)
        samples[done++] = (int16_t)u16(pair) / 32768.0f;
    if (done == 0 && audio->samples_left > 0)
        quit("%s is cut short by %lld samples", audio->path, (long long)audio->samples_left);
    memset(samples + done, 0, (size_t)(count - done) * sizeof *samples);
    return done;
}
