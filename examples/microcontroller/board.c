/* Starts a Cortex-M and calls main. The symbols of the memory's layout are board.ld's. */

#include "board.h"

#include <stdint.h>
#include <string.h>

extern volatile uint32_t stack_start[], stack_end[];
extern char data_start[], data_end[], data_in_flash[], bss_start[], bss_end[];
int main(void);

__asm__(".pushsection .rodata.weights, \"a\"\n"
        ".global weights, weight_bytes\n"
        ".balign 64\n"
        "weights: .incbin \"weights.bin\"\n"
        "1: .balign 4\n"
        "weight_bytes: .word 1b - weights\n"
        ".popsection");

enum { SYS_WRITE0 = 0x04, SYS_EXIT = 0x18, RUN_TIME_ERROR = 0x20023, APPLICATION_EXIT = 0x20026 };
enum { PAINT = 0x5AC3A53C }; /* of the stack that nothing has written to */

static void semihost(uintptr_t operation, uintptr_t argument) {
    register uintptr_t r0 __asm__("r0") = operation, r1 __asm__("r1") = argument;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
}

void print(const char *text) { semihost(SYS_WRITE0, (uintptr_t)text); }

void print_number(const char *before, unsigned number) {
    char text[11] = {0}, *at = text + sizeof text - 1;
    do *--at = (char)('0' + number % 10); while (number /= 10);
    print(before);
    print(at);
}

void quit(const char *cause) {
    print(cause);
    print("\n");
    for (;;) semihost(SYS_EXIT, RUN_TIME_ERROR);
}

size_t stack_used_bytes(void) {
    const volatile uint32_t *word = stack_start;
    while (*word == PAINT) word++;
    return (uintptr_t)stack_end - (uintptr_t)word;
}

static void fault(void) { quit("the processor faulted"); }

void reset(void) {
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* CPACR: the FPU is off at first */
    __asm__ volatile("dsb; isb" ::: "memory");
#endif
    memcpy(data_start, data_in_flash, (uintptr_t)data_end - (uintptr_t)data_start);
    memset(bss_start, 0, (uintptr_t)bss_end - (uintptr_t)bss_start);
    uintptr_t top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (volatile uint32_t *word = stack_start; (uintptr_t)word < top; word++) *word = PAINT;
    semihost(SYS_EXIT, main() ? RUN_TIME_ERROR : APPLICATION_EXIT);
}

/* The processor starts from this table. Every fault becomes a hard fault, as no other kind is enabled. */
__attribute__((section(".vectors"), used)) static const struct {
    volatile uint32_t *stack;
    void (*reset)(void), (*nmi)(void), (*hard_fault)(void);
} vectors = {stack_end, reset, fault, fault};
