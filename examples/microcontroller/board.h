/* What a program needs of a Cortex-M board. */

#include <stddef.h>

/* weights.bin, in flash. */
extern const char weights[];
extern const size_t weight_bytes;

/* These go through semihosting, so they need an emulator or a debugger. */
void print(const char *text);
void print_number(const char *before, unsigned number);
_Noreturn void quit(const char *cause);

/* The most since the reset. */
size_t stack_used_bytes(void);
