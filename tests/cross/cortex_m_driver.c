/* Makes the calls of calls.inc, and prints a line for each: its error, or each output's bytes in hexadecimal. */

#include <string.h>

#include "board.h"
#include "model.h"

static _Alignas(MODEL_ALIGNMENT) char arena[MODEL_ARENA_BYTES], results[16 << 10];
static model_instance model;
static model_output outputs[MODEL_OUTPUTS];
#include "inputs.inc"

static void call(const model_input *inputs) {
    model_status status = model_size_outputs(&model, inputs, outputs);
    size_t used = 0;
    for (int i = 0; i < MODEL_OUTPUTS && !status; i++) outputs[i].data = results + used, used += (outputs[i].bytes + 7) / 8 * 8;
    if (used > sizeof results) quit("the outputs are too large for this test");
    if (status || (status = model_call(&model, inputs, outputs))) print(model_message(&model));
    for (int i = 0; i < MODEL_OUTPUTS && !status; i++) {
        for (const uint8_t *at = outputs[i].data, *end = at + outputs[i].bytes; at < end; at++)
            print((const char[]){"0123456789abcdef"[*at >> 4], "0123456789abcdef"[*at & 15], 0});
        print(" ");
    }
    print("\n");
}

int main(void) {
#ifndef __ARM_FEATURE_UNALIGNED
    *(volatile uint32_t *)0xE000ED14 |= 1 << 3; /* CCR: the emulated Cortex-M3 faults where a Cortex-M0 would */
#endif
    memset(arena, 0xFF, sizeof arena); /* RAM is not cleared at power-on */
    if (model_init(&model, weights, weight_bytes, arena, sizeof arena, 1)) quit(model_message(&model));
#include "calls.inc"
    print_number("", stack_used_bytes());
    return 0;
}
