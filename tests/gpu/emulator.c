// The threads of a GPU block, as fibers on one thread of the CPU. See emulator.py.
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

enum { WARP = 32, MAX_THREADS = 1024, HINTS = 1 << 12, STACK = (256 << 10) + 192 };  // odd, to spread over cache sets
enum { READ_ONLY, WRITABLE, SHARED };
enum { DONE, AT_BARRIER, AT_SHUFFLE, AT_LOAD, AT_PRODUCT };

typedef struct { uint64_t start, size, kind; } Region;
typedef void *Jump[5];
typedef struct { Jump start, resume; int state, line, value, mask, received; uint32_t *words; } Fiber;

static Fiber fibers[MAX_THREADS];
static char stacks[MAX_THREADS][STACK], message[256];
static Jump scheduler, failed;
static void (*entry)(const uint64_t *);
static const uint64_t *parameters;
static const Region *regions;
static int region_count, threads, reversed, thread, block;
int fault_line;

// The compiler's own jumps save three registers and no signal mask. `noipa` tells it that any global may change meanwhile.
__attribute__((noipa, noreturn)) static void jump(Jump to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) static void transfer(Jump from, Jump to) {
    if (!__builtin_setjmp(from)) jump(to);
}

#define FAIL(line, format, ...) \
    (snprintf(message, sizeof message, "block %d, thread %d: " format, block, thread, ##__VA_ARGS__), \
     fault_line = line, jump(failed))

static void fiber_main(void) {
    if (!__builtin_setjmp(fibers[thread].start)) jump(scheduler);
    entry(parameters);
    fibers[thread].state = DONE;
    fibers[thread].line = 0;
    jump(scheduler);
}

__attribute__((constructor)) static void make_fibers(void) {
    static ucontext_t context;
    for (thread = 0; thread < MAX_THREADS; thread++) {
        getcontext(&context);
        context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK};
        makecontext(&context, fiber_main, 0);
        if (!__builtin_setjmp(scheduler)) setcontext(&context);
    }
}

static void wait_at(int state, int line) {
    fibers[thread].state = state;
    fibers[thread].line = line;
    transfer(fibers[thread].resume, scheduler);
}

int thread_index(int line) { return thread; }
int block_index(int line) { return block; }

void barrier(int line, int number) {
    if (number) FAIL(line, "only barrier 0 is emulated");
    wait_at(AT_BARRIER, line);
}

int shuffle(int line, int members, int value, int mask, int clamp) {
    if (members != -1 || clamp != WARP - 1 || mask < 0 || mask >= WARP) FAIL(line, "the shuffle is not over one whole warp");
    fibers[thread].value = value;
    fibers[thread].mask = mask;
    wait_at(AT_SHUFFLE, line);
    return fibers[thread].received;
}

static int holds(Region region, uint64_t address, uint64_t size) {
    return address - region.start < region.size && size <= region.size - (address - region.start);
}

void check_access(int line, uint64_t address, uint64_t size, uint64_t alignment, int writes) {
    static int hints[HINTS];  // the region that each line reached last
    int n = hints[line % HINTS];
    if (address & (alignment - 1)) FAIL(line, "the access is misaligned by %d bytes", (int)(address % alignment));
    if (n >= region_count || !holds(regions[n], address, size)) {
        if (holds((Region){(uint64_t)stacks[thread], STACK}, address, size)) return;
        for (n = 0; n < region_count && !holds(regions[n], address, size);) n++;
        if (n == region_count) FAIL(line, "the access is out of bounds");
        hints[line % HINTS] = n;
    }
    if (writes && regions[n].kind == READ_ONLY) FAIL(line, "the store is to read-only memory");
}

// `words` has the address of this thread's row, and gets its four words. `mask` says whether to transpose.
void load_matrices(int line, int transposed, uint32_t *words) {
    uint64_t address = words[0] | (uint64_t)words[1] << 32;
    check_access(line, address, 16, 16, 0);
    fibers[thread].words = words, fibers[thread].mask = transposed;
    wait_at(AT_LOAD, line);
}

// `words` has 4 words of the left operand, 2 of the right and 4 sums. Its first four get the new sums.
void multiply_matrices(int line, int is_half, uint32_t *words) {
    fibers[thread].words = words, fibers[thread].mask = is_half;
    wait_at(AT_PRODUCT, line);
}

static void load_for_warp(Fiber *lanes) {
    uint16_t rows[WARP][8];
    for (int n = 0; n < WARP; n++) memcpy(rows[n], (void *)(lanes[n].words[0] | (uint64_t)lanes[n].words[1] << 32), 16);
    for (int n = 0; n < WARP; n++)
        for (int word = 0, g = n / 4, t = n % 4 * 2; word < 4; word++) {
            uint16_t (*m)[8] = rows + 8 * word;
            lanes[n].words[word] = lanes->mask ? m[t][g] | (uint32_t)m[t + 1][g] << 16 : m[g][t] | (uint32_t)m[g][t + 1] << 16;
        }
}

typedef union { uint32_t bits; float value; } Single;

static double widened(uint16_t bits, int is_half) {
    union { uint16_t bits; _Float16 value; } half = {bits};
    return is_half ? (float)half.value : (Single){(uint32_t)bits << 16}.value;
}

static void multiply_for_warp(Fiber *lanes) {
    double left[16][16], right[8][16];
    for (int n = 0; n < WARP; n++)
        for (int word = 0; word < 6; word++)
            for (int half = 0, g = n / 4, t = n % 4 * 2; half < 2; half++) {
                double *pair = word < 4 ? &left[g + word % 2 * 8][t + word / 2 * 8] : &right[g][t + (word - 4) * 8];
                pair[half] = widened(lanes[n].words[word] >> 16 * half, lanes->mask);
            }
    for (int n = 0; n < WARP; n++)
        for (int k = 0; k < 4; k++) {
            double exact = (Single){lanes[n].words[6 + k]}.value;
            for (int step = 0; step < 16; step++) exact += left[n / 4 + k / 2 * 8][step] * right[n % 4 * 2 + k % 2][step];
            Single sum = {.value = exact};
            lanes[n].words[k] = sum.bits - (isfinite(sum.value) && fabs(sum.value) > fabs(exact));  // tensor cores truncate
        }
}

static int in_order(int n, int count) { return reversed ? count - 1 - n : n; }

static void require_together(int first, int count) {
    for (thread = first; thread < first + count; thread++) {
        int line = fibers[thread].line, other = fibers[first].line;
        if (line != other) FAIL(line ? line : other, "it diverges from thread %d at a barrier or shuffle", first);
    }
}

// A warp runs as far ahead of the others as it may: to a barrier, or to its end.
static void run_warp(int first, int starting) {
    int count = threads - first < WARP ? threads - first : WARP;
    for (;; starting = 0) {
        for (int n = 0; n < count; n++) {
            thread = first + in_order(n, count);
            transfer(scheduler, starting ? fibers[thread].start : fibers[thread].resume);
        }
        require_together(first, count);
        Fiber *lanes = fibers + first;
        if (lanes->state < AT_SHUFFLE) return;
        if (count < WARP) FAIL(lanes->line, "the shuffle is not over one whole warp");
        if (lanes->state == AT_LOAD) load_for_warp(lanes);
        else if (lanes->state == AT_PRODUCT) multiply_for_warp(lanes);
        else for (int n = 0; n < WARP; n++) lanes[n].received = lanes[n ^ lanes[n].mask].value;
    }
}

static void run_block(int poison) {
    int warps = (threads + WARP - 1) / WARP;
    for (int n = 0; n < region_count; n++)
        if (regions[n].kind == SHARED) memset((void *)regions[n].start, poison, regions[n].size);
    for (int starting = 1; starting || fibers->state != DONE; starting = 0) {
        for (int n = 0; n < warps; n++) run_warp(in_order(n, warps) * WARP, starting);
        require_together(0, threads);
    }
}

// Gives the first fault, or NULL.
const char *launch(void *code, const uint64_t *values, const Region *memory, int count, int blocks, int width,
                   int backwards, int poison) {
    entry = code, parameters = values, regions = memory, region_count = count, threads = width, reversed = backwards;
    if (__builtin_setjmp(failed)) return message;
    for (int n = 0; n < blocks; n++) {
        block = in_order(n, blocks);
        run_block(poison);
    }
    return NULL;
}
