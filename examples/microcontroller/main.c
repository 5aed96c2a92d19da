/* Classifies handwritten digits, with no operating system and no heap. */

#include "board.h"
#include "digits.h"

static const struct { uint8_t label, pixels[8 * 8]; } images[] = {
#include "images.inc"
};

static _Alignas(DIGITS_ALIGNMENT) char arena[DIGITS_ARENA_BYTES];
static digits_instance model;

int main(void) {
    if (digits_init(&model, weights, weight_bytes, arena, sizeof arena, 1)) quit(digits_message(&model));
    for (size_t i = 0; i < sizeof images / sizeof *images; i++) {
        float probabilities[10];
        const digits_input input = {images[i].pixels, {1, 1, 8, 8}};
        digits_output output = {.data = probabilities, .bytes = sizeof probabilities};
        if (digits_call(&model, &input, &output)) quit(digits_message(&model));

        unsigned best = 0;
        for (unsigned digit = 1; digit < 10; digit++)
            if (probabilities[digit] > probabilities[best]) best = digit;
        print_number("a ", images[i].label);
        print_number(" is read as ", best);
        print_number(" (", (unsigned)(probabilities[best] * 100 + 0.5f));
        print("%)\n");
    }
    print_number("the stack held at most ", stack_used_bytes());
    print(" bytes\n");
    return 0;
}
