/* The link fails unless all variables and the stack fit in 256 KiB. The Makefile defines stack_bytes. */

MEMORY {
    flash (rx) : ORIGIN = 0x00000000, LENGTH = 1M
    ram (rw) : ORIGIN = 0x20000000, LENGTH = 256K
}

ENTRY(reset)

SECTIONS {
    .text : { KEEP(*(.vectors)) *(.text*) } > flash
    .rodata : { *(.rodata*) } > flash
    .ARM.exidx : { *(.ARM.exidx*) } > flash

    /* The stack comes first, so that an overflow leaves the RAM and faults, instead of changing variables. */
    .stack (NOLOAD) : { stack_start = .; . += stack_bytes; . = ALIGN(8); stack_end = .; } > ram
    .data : { data_start = .; *(.data*) data_end = .; } > ram AT > flash
    .bss (NOLOAD) : { bss_start = .; *(.bss* COMMON) bss_end = .; } > ram AT > ram
    data_in_flash = LOADADDR(.data);
}

ASSERT(!DEFINED(malloc) && !DEFINED(_malloc_r) && !DEFINED(_sbrk), "there is no heap, but something calls malloc")
