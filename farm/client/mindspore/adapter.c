/* Lets MindSpore call one of our kernels. It is linked once, and each kernel gets a copy of the library, in
 * which the last segment holds a table and the kernel's code. The macros come from linker.py.
 * The C and maths libraries are those of the process that loads it. */

#ifdef __aarch64__
#pragma GCC target("no-outline-atomics") /* which would call libgcc */
#endif

#include <math.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define STACK_SCRATCH 16384

typedef int32_t Task(void *data, int64_t index, int64_t thread);
typedef int Share(int id, int count, void *data);

/* MindSpore's first argument. `launch` calls `share` once on each of its threads. */
typedef struct {
    int (*launch)(Share *share, void *data, int hint);
} Callbacks;

typedef struct Context {
    int32_t (*parallel)(struct Context *, Task *, void *data, int64_t count);
    int64_t threads;
    void *scratch;
    int64_t scratch_size, scratch_needed;
    void *const *math;
    const Callbacks *callbacks;
} Context;

typedef struct {
    Task *task;
    void *data;
    int64_t tasks;
    atomic_int status;
} Loop;

typedef int32_t Entry(void **buffers, const int64_t *dims, Context *context);

/* The kernel's offset from here, the number of its buffers, the position of each among MindSpore's
 * arguments, and then its name. */
extern const struct {
    uint32_t entry, count, slots[];
} table __attribute__((visibility("hidden")));
__asm__(".pushsection .kernel, \"ax\"; table: .zero 8; .popsection");

#define ENTRY ((Entry *)((uintptr_t)&table + table.entry))

static void *const math[] = {MATH_FUNCTIONS};

/* Scratch is sized before MindSpore says how many threads it has, so any beyond the CPUs get no work. */
static int64_t threads;

/* Scratch too large for the stack, kept between calls. A call that finds it taken allocates its own. */
static void *_Atomic spare;

__attribute__((constructor)) static void load(void) { threads = sysconf(_SC_NPROCESSORS_ONLN); }

__attribute__((destructor)) static void unload(void) { free(atomic_exchange(&spare, NULL)); }

/* MindSpore's kernels return nothing, and going on would train on garbage. */
__attribute__((cold, noreturn)) static void fail(const char *reason) {
    fprintf(stderr, "error: %s: %s\n", (const char *)&table.slots[table.count], reason);
    abort();
}

static int run_share(int id, int count, void *data) {
    Loop *loop = data;
    int64_t workers = count < threads ? count : threads;
    if (id >= workers) return 0;
    int32_t status = OK;
    for (int64_t n = loop->tasks * id / workers, end = loop->tasks * (id + 1) / workers; n < end; n++)
        status |= loop->task(loop->data, n, id);
    if (status != OK) loop->status |= status;
    return 0;
}

static int32_t parallel(Context *context, Task *task, void *data, int64_t count) {
    if (count <= 1) return count ? task(data, 0, 0) : OK;
    Loop loop = {task, data, count, OK};
    context->callbacks->launch(run_share, &loop, 0);
    return loop.status;
}

__attribute__((noinline)) static int32_t run_on_heap(void **buffers, Context *context) {
    void *scratch = atomic_exchange(&spare, NULL);
    if (!scratch && posix_memalign(&scratch, SCRATCH_ALIGNMENT, context->scratch_needed))
        fail("there is not enough memory");
    context->scratch = scratch;
    context->scratch_size = context->scratch_needed;
    int32_t status = ENTRY(buffers, NULL, context);
    free(atomic_exchange(&spare, scratch));
    return status;
}

void EXPORTED(void **arguments) {
    void *buffers[table.count];
    for (uint32_t n = 0; n < table.count; n++) buffers[n] = arguments[table.slots[n]];

    _Alignas(SCRATCH_ALIGNMENT) char scratch[STACK_SCRATCH];
    Context context = {parallel, threads, scratch, sizeof scratch, 0, math, arguments[0]};
    int32_t status = ENTRY(buffers, NULL, &context);
    if (status == NEEDS_SCRATCH) status = run_on_heap(buffers, &context);
    if (status != OK) fail("an index is out of range");
}
