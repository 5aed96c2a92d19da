# `make run` trains and exports a model, builds it for a Cortex-M4, and runs it on an emulated board.
# It needs scikit-learn, and Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
# With no FPU: make run CPU=-mcpu=cortex-m3 BOARD=mps2-an385
PYTHON ?= python3
CC := arm-none-eabi-gcc
CPU := -mcpu=cortex-m4 -mfloat-abi=hard
CFLAGS := $(CPU) -O2 -Wall -Wextra -Werror
BOARD := mps2-an386
OUT := out

# The header's bound for all models, and 1 KiB for the program's own. The program prints what it really took.
STACK_BYTES = $$(awk '$$2 == "DIGITS_STACK_BYTES" {print $$3 + 1024}' $(OUT)/digits/digits.h)

.PHONY: firmware run
firmware: $(OUT)/images.inc
	$(MAKE) -C $(OUT)/digits CC=$(CC) CFLAGS="$(CFLAGS)"
	$(CC) $(CFLAGS) -I$(OUT) -I$(OUT)/digits main.c board.c $(OUT)/digits/libdigits.a -lm -o $(OUT)/digits.elf \
		--specs=nano.specs -nostartfiles -Wl,--defsym=stack_bytes=$(STACK_BYTES),--gc-sections,--print-memory-usage -T board.ld

$(OUT)/images.inc: export.py
	$(PYTHON) export.py $(OUT)

run: firmware
	qemu-system-arm -machine $(BOARD) -nodefaults -nic none -display none -kernel $(OUT)/digits.elf \
		-chardev stdio,id=console -semihosting-config enable=on,chardev=console
