/* Runs an exported spotter on a bare Cortex-M4, and counts its instructions.

   It has no C library but libm. Through semihosting, it reads 16-bit samples from the file "sound", and writes
   rows of four 32-bit words to the file "results". board.py reads those. */
#include <stdint.h>
#include <string.h>

#include "model.h"

#define REGISTER(address) (*(volatile uint32_t *)(address))
#define CPACR REGISTER(0xE000ED88)
#define SYSTICK_CONTROL REGISTER(0xE000E010)
#define SYSTICK_RELOAD REGISTER(0xE000E014)
#define SYSTICK_NOW REGISTER(0xE000E018)
#define TICK_MASK 0xFFFFFFu
#define UNUSED_STACK 0xA5A5A5A5u
#define TURNS 1000000u

enum { OPEN = 0x01, WRITE = 0x05, READ = 0x06, EXIT = 0x18 };
enum { READ_BINARY = 1, WRITE_BINARY = 5, FINISHED = 0x20026, FAILED = 0x20023 };
enum { REPORT, STEP, CALIBRATION, STACK };

extern uint32_t data_in_flash[], data_start[], data_end[], bss_end[], stack_top[];

static model_state state;
static int16_t samples[MODEL_HOP];
static uint32_t results;

static uint32_t host(uint32_t operation, const void *arguments)
{
    register uint32_t r0 __asm__("r0") = operation;
    register const void *r1 __asm__("r1") = arguments;
    __asm__ volatile("bkpt 0xAB" : "+r"(r0) : "r"(r1) : "memory");
    return r0;
}

static uint32_t open_file(const char *name, uint32_t mode)
{
    return host(OPEN, (uint32_t[]){(uint32_t)name, mode, strlen(name)});
}

static void put(uint32_t kind, uint32_t a, uint32_t b, uint32_t c)
{
    const uint32_t row[] = {kind, a, b, c};
    host(WRITE, (uint32_t[]){results, (uint32_t)row, sizeof row});
}

static uint32_t ticks_since(uint32_t start)
{
    return (start - SYSTICK_NOW) & TICK_MASK; /* It counts down. */
}

/* The emulator's clock advances with each instruction, so a loop of known length gives their ratio. */
static void calibrate(void)
{
    uint32_t turns = TURNS, start = SYSTICK_NOW;
    __asm__ volatile("1: subs %0, #1\n bne 1b" : "+r"(turns) : : "cc");
    put(CALIBRATION, 2 * TURNS, ticks_since(start), 0);
}

__attribute__((noinline)) static void listen(void)
{
    const uint32_t sound = open_file("sound", READ_BINARY);
    model_init(&state);
    for (uint32_t step = 1; host(READ, (uint32_t[]){sound, (uint32_t)samples, sizeof samples}) == 0; step++) {
        model_report report;
        uint32_t has_report = 0, score, start = SYSTICK_NOW;
        for (int i = 0; i < MODEL_HOP; i++) has_report |= model_listen(&state, samples[i] / 32768.0f, &report);
        put(STEP, ticks_since(start), 0, 0);
        if (has_report) {
            memcpy(&score, &report.score, sizeof score);
            put(REPORT, step, report.index, score);
        }
    }
}

void reset(void)
{
    CPACR |= 0xFu << 20; /* Turns the floating-point unit on. */
    __asm__ volatile("dsb\n isb");
    for (uint32_t *word = data_start; word < bss_end; word++) {
        *word = word < data_end ? data_in_flash[word - data_start] : 0;
    }
    volatile uint32_t *unused = bss_end, *stack;
    __asm__ volatile("mov %0, sp" : "=r"(stack));
    while (unused < stack) *unused++ = UNUSED_STACK;
    SYSTICK_RELOAD = TICK_MASK;
    SYSTICK_CONTROL = 5; /* On, at the processor's clock, without an interrupt. */
    results = open_file("results", WRITE_BINARY);
    calibrate();
    listen();
    for (unused = bss_end; *unused == UNUSED_STACK;) unused++;
    put(STACK, 4 * (stack_top - unused), 0, 0);
    host(EXIT, (void *)FINISHED);
}

static void fault(void)
{
    host(EXIT, (void *)FAILED);
}

__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, reset, fault, fault};
