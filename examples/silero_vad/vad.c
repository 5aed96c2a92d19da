/* Streams a WAV file through Silero VAD, and prints where there is speech. export.py says how to build it. */

#include "silero.h"
#include "wav.h"

enum { RATE = 16000, CONTEXT = 64, FRAME = 512, PAUSE = 4 * FRAME }; /* in samples; a shorter pause ends no segment */

static _Alignas(SILERO_ALIGNMENT) char weights[SILERO_WEIGHT_BYTES], arena[SILERO_ARENA_BYTES];

int main(int count, char **arguments) {
    if (count != 3) quit("usage: vad weights.bin speech.wav, or - for the standard input");
    FILE *file = open_file(arguments[1]);
    const size_t weight_bytes = fread(weights, 1, sizeof weights, file);
    fclose(file);
    silero_instance model;
    if (silero_init(&model, weights, weight_bytes, arena, sizeof arena, 1)) quit("%s", silero_message(&model));

    wav audio = open_wav(arguments[2], RATE);
    float window[CONTEXT + FRAME] = {0}, probability = 0, peak = 0;
    int64_t now = 0, start = -1, end = 0;
    for (int fresh = FRAME; fresh > 0; now += fresh) {
        memmove(window, window + FRAME, sizeof(float[CONTEXT]));
        if ((fresh = read_wav(&audio, window + CONTEXT, FRAME)) > 0) {
            const silero_input input = {window, {1, CONTEXT + FRAME}};
            silero_output output = {.data = &probability, .bytes = sizeof probability};
            if (silero_call(&model, &input, &output)) quit("%s", silero_message(&model));
            if (start < 0 && probability >= 0.5f) start = now, peak = 0;
            if (probability >= 0.35f) end = now + fresh; /* speech takes less to go on than to start */
            if (probability > peak) peak = probability;
        }
        if (start >= 0 && (fresh == 0 || now + fresh - end >= PAUSE)) {
            printf("speech from %.3f to %.3f s, with a probability of up to %.6f\n", (double)start / RATE, (double)end / RATE, peak);
            fflush(stdout);
            start = -1;
        }
    }
    return 0;
}
