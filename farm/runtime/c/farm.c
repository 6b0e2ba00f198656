/* Kernel Farm's runtime for C. It checks a bundle, maps its code, and serves the requests of its bytecode,
 * which does all else. docs/reference/bundles.md describes both. This file is valid C11 and C++11. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include "farm.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#if defined(__linux__) && defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__) && defined(__aarch64__)
#include <sys/auxv.h>
#else
#error "Kernel Farm runs on Linux, on x86-64 and aarch64"
#endif

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define ADDRESS(pointer) ((int64_t)(intptr_t)(pointer))
#define POINTER(address) ((void *)(intptr_t)(address))
#define FORMATTED(position) __attribute__((format(printf, position, position + 1)))
#ifdef __clang__ /* whose checks of indirect calls read a signature that generated code does not have */
#define CALLS_GENERATED_CODE __attribute__((no_sanitize("function", "cfi-icall")))
#else
#define CALLS_GENERATED_CODE
#endif

enum { BUNDLE_VERSION = 2, CONVENTION_VERSION = 1, PREFIX_SIZE = 64 };
enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20, MAPPED_BYTES = 1 << 20, MAX_THREADS = 1024 };
static const uint64_t MAX_BYTES = (uint64_t)1 << 46;

/* The numbers of farm/runtime/bytecode.py and farm/runtime/abi.py. */
enum {
    R_PARALLEL,
    R_THREADS,
    R_SCRATCH,
    R_SCRATCH_SIZE,
    R_SCRATCH_NEEDED,
    R_MATH,
    R_POOL,
    R_CODE,
    R_REGISTERS,
    R_COUNTER,
    R_REQUEST,
    R_A,
    R_B,
    R_C,
    FIXED_REGISTERS
};
enum { ASK_DONE, ASK_OUTPUT, ASK_SEED, ASK_ALLOCATE, ASK_ALLOCATE_STATE, ASK_FREE, ASK_COPY };
enum { CAUSE_INPUT, CAUSE_DATA, CAUSE_STATE, CAUSE_SPOILT, CAUSES };
enum { AT_RUN, AT_COMMIT, AT_EXPLAIN, AT_TRUNCATE, AT_COPY, AT_MAIN, ENTRIES };
enum { OF_WORKING, OF_WEIGHTS, OF_KERNELS, OF_ARGUMENTS, OF_LENGTH, LAYOUT };
enum { RUNNER_RUN, RUNNER_PARALLEL, RUNNER_WORKER, RUNNER_ENTRIES };
enum { STOP_PAUSED = -1, STOP_OVERFLOW = -3, STOP_UNMET = -4, STOP_UNKNOWN_OPCODE = -5 };
enum { STATUS_BAD_INDEX = 1, STATUS_NEEDS_SCRATCH = 2, STATUS_NEGATIVE_SIZE = 3 };
enum { POOL_LINE = 128, POOL_LINES = 5 };

typedef struct bytes {
    const unsigned char *at;
    size_t size;
} bytes;

static bytes bytes_at(const void *at, size_t size) {
    bytes result = {(const unsigned char *)at, size};
    return result;
}

static bool spells(bytes text, const char *word) {
    return text.size == strlen(word) && !memcmp(text.at, word, text.size);
}

/* --------------------------------------------------------------------------------------------- messages */

FORMATTED(2) static void say(farm_error *error, const char *format, ...) {
    size_t used = strlen(error->message);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, arguments);
    va_end(arguments);
}

/* Names come from files, and must not steer a terminal. */
static void say_text(farm_error *error, bytes text) {
    for (size_t n = 0; n < text.size && n < sizeof error->message; n++) {
        unsigned char byte = text.at[n];
        if (byte == '\t' || byte == '\n' || byte == '\r')
            say(error, "\\%c", byte == '\t' ? 't' : byte == '\n' ? 'n' : 'r');
        else
            say(error, byte < ' ' || byte == 0x7f ? "\\x%02x" : "%c", byte);
    }
}

static void say_name(farm_error *error, const char *name) { say_text(error, bytes_at(name, strlen(name))); }

static void say_place(farm_error *error, const char *role, const farm_port *port) {
    say(error, "%s \"", role);
    say_name(error, port->name);
    say(error, "\": ");
}

/* With commas between thousands. */
static void say_count(farm_error *error, uint64_t count) {
    if (count >= 1000) say_count(error, count / 1000);
    say(error, count >= 1000 ? ",%03d" : "%d", (int)(count % 1000));
}

static void say_shape(farm_error *error, int rank, const int64_t *shape, const char *const *dims) {
    say(error, "[");
    for (int axis = 0; axis < rank; axis++) {
        say(error, "%s", axis ? ", " : "");
        if (dims && dims[axis])
            say_name(error, dims[axis]);
        else
            say(error, "%" PRId64, shape[axis]);
    }
    say(error, "]");
}

/* Ends the message with this text, and gives false. */
static bool fail(farm_error *error, farm_status status, const char *text) {
    say(error, "%s", text);
    error->status = status;
    return false;
}

static bool fail_in_system(farm_error *error, farm_status status, const char *text) {
    const char *cause = strerror(errno);
    say(error, "%s: ", text);
    return fail(error, status, cause);
}

static bool fail_to_allocate(farm_error *error, uint64_t size) {
    say(error, "cannot allocate ");
    say_count(error, size);
    return fail(error, FARM_NO_MEMORY, " bytes of memory");
}

static bool fail_on_null(farm_error *error) { return fail(error, FARM_BAD_ARGUMENT, "an argument is NULL"); }

/* Each public function starts with this, so that the others always have somewhere to write. */
static farm_error *cleared(farm_error *error, farm_error *spare) {
    error = error ? error : spare;
    error->status = FARM_OK;
    error->message[0] = '\0';
    return error;
}

/* ----------------------------------------------------------------------------------------------- dtypes */

static const struct {
    const char *name;
    size_t size;
} DTYPES[] = {
    {"unknown", 0}, {"bool", 1},     {"int8", 1},    {"int16", 2},   {"int32", 4},
    {"int64", 8},   {"uint8", 1},    {"uint16", 2},  {"uint32", 4},  {"uint64", 8},
    {"float16", 2}, {"bfloat16", 2}, {"float32", 4}, {"float64", 8}, {"complex64", 8},
};

static size_t dtype_index(farm_dtype dtype) { return (size_t)dtype < COUNT(DTYPES) ? (size_t)dtype : 0; }
const char *farm_dtype_name(farm_dtype dtype) { return DTYPES[dtype_index(dtype)].name; }
size_t farm_dtype_size(farm_dtype dtype) { return DTYPES[dtype_index(dtype)].size; }

static size_t alignment_of(farm_dtype dtype) { return dtype == FARM_COMPLEX64 ? 4 : farm_dtype_size(dtype); }

/* UINT64_MAX if the bytes are too many to count. The sizes must not be negative. */
static uint64_t tensor_bytes(farm_dtype dtype, int rank, const int64_t *shape) {
    uint64_t size = farm_dtype_size(dtype);
    for (int axis = 0; axis < rank; axis++)
        if (__builtin_mul_overflow(size, (uint64_t)shape[axis], &size)) size = UINT64_MAX;
    return size;
}

/* ----------------------------------------------------------------------------------------------- memory */

/* Aligned memory. Large blocks are mapped, and ask for huge pages, which spare faults and TLB misses. */
typedef struct block {
    struct block *next;
    unsigned char *at;
    void *mapping;
    size_t mapped;
} block;

static block *new_block(uint64_t size, bool is_zeroed, farm_error *error) {
    block *made = NULL;
    if (size < HUGE_PAGE) {
        size_t whole = sizeof(block) + ALIGNMENT + size;
        if ((made = (block *)(is_zeroed ? calloc(1, whole) : malloc(whole)))) {
            made->mapping = NULL;
            made->at = (unsigned char *)(made + 1) + (0 - (uintptr_t)(made + 1)) % ALIGNMENT;
        }
    } else if (size <= MAX_BYTES && (made = (block *)malloc(sizeof(block)))) {
        made->mapped = size + HUGE_PAGE;
        made->mapping = mmap(NULL, made->mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (made->mapping == MAP_FAILED) {
            free(made);
            made = NULL;
        } else {
            madvise(made->mapping, made->mapped, MADV_HUGEPAGE);
            made->at = (unsigned char *)made->mapping + (0 - (uintptr_t)made->mapping) % HUGE_PAGE;
        }
    }
    if (made)
        made->next = NULL;
    else
        fail_to_allocate(error, size);
    return made;
}

static void free_blocks(block *list) {
    while (list) {
        block *next = list->next;
        if (list->mapping) munmap(list->mapping, list->mapped);
        free(list);
        list = next;
    }
}

/* Memory that is freed with the list. NULL on failure. */
static void *allocate_in(block **list, uint64_t size, bool is_zeroed, farm_error *error) {
    block *made = new_block(size, is_zeroed, error);
    if (!made) return NULL;
    made->next = *list;
    *list = made;
    return made->at;
}

static void *copy_into(block **list, bytes source, farm_error *error) {
    unsigned char *copy = (unsigned char *)allocate_in(list, source.size + 1, false, error);
    if (!copy) return NULL;
    memcpy(copy, source.at, source.size);
    copy[source.size] = '\0'; /* so that a name is a string */
    return copy;
}

static void free_from(block **list, int64_t address) {
    while (*list && ADDRESS((*list)->at) != address) list = &(*list)->next;
    if (*list) {
        block *found = *list;
        *list = found->next;
        found->next = NULL;
        free_blocks(found);
    }
}

/* An executable copy, in `size + 1` bytes of its own pages. NULL on failure. */
static unsigned char *map_code(bytes image, farm_error *error) {
    void *pages = mmap(NULL, image.size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
        fail_to_allocate(error, image.size);
        return NULL;
    }
    memcpy(pages, image.at, image.size);
    if (mprotect(pages, image.size + 1, PROT_READ | PROT_EXEC)) {
        fail_in_system(error, FARM_UNSUPPORTED, "this process may not run generated code");
        munmap(pages, image.size + 1);
        return NULL;
    }
    __builtin___clear_cache((char *)pages, (char *)pages + image.size);
    return (unsigned char *)pages;
}

/* ---------------------------------------------------------------------------------------------- targets */

/* As farm/runtime/targets.py has them. Each feature is a bit, in the order of FEATURES. */
static const char *const FEATURES[] = {
    "SSE3",    "SSSE3",    "SSE41",    "SSE42",    "POPCNT",   "AVX",     "AVX2",       "FMA3",  "F16C",
    "AVX512F", "AVX512BW", "AVX512CD", "AVX512DQ", "AVX512VL", "AVXVNNI", "AVX512VNNI", "ASIMD", "ASIMDDP",
};
enum {
    X86_V2 = (1 << 5) - 1,
    X86_V3 = (1 << 9) - 1,
    X86_V4 = (1 << 14) - 1,
    AVX_VNNI = 1 << 14,
    AVX512_VNNI = 1 << 15,
    ARM_SIMD = 1 << 16,
    ARM_DOT = 1 << 17
};

typedef struct target {
    const char *name, *baseline, *architecture;
    unsigned needs;
} target;

/* From worst to best. A variant follows its baseline. */
static const target TARGETS[] = {
    {"x86-64-v2", "x86-64-v2", "x86_64", X86_V2},
    {"x86-64-v3", "x86-64-v3", "x86_64", X86_V3},
    {"x86-64-v3-vnni", "x86-64-v3", "x86_64", X86_V3 | AVX_VNNI},
    {"x86-64-v4", "x86-64-v4", "x86_64", X86_V4},
    {"x86-64-v4-vnni", "x86-64-v4", "x86_64", X86_V4 | AVX512_VNNI},
    {"aarch64", "aarch64", "aarch64", ARM_SIMD},
    {"aarch64-dotprod", "aarch64", "aarch64", ARM_SIMD | ARM_DOT},
};

#ifdef __x86_64__
static const char ARCHITECTURE[] = "x86_64";

static unsigned cpu_features(void) {
    enum { SAVES_AVX = 0x06, SAVES_AVX512 = 0xe6 }; /* the registers that the system must save */
    static const struct {
        unsigned char word, bit, saved;
    } PLACES[] = {
        {0, 0, 0},
        {0, 9, 0},
        {0, 19, 0},
        {0, 20, 0},
        {0, 23, 0},
        {0, 28, SAVES_AVX},
        {1, 5, SAVES_AVX},
        {0, 12, SAVES_AVX},
        {0, 29, SAVES_AVX},
        {1, 16, SAVES_AVX512},
        {1, 30, SAVES_AVX512},
        {1, 28, SAVES_AVX512},
        {1, 17, SAVES_AVX512},
        {1, 31, SAVES_AVX512},
        {3, 4, SAVES_AVX},
        {2, 11, SAVES_AVX512},
    };
    unsigned words[4] = {0, 0, 0, 0}, subleaves = 0, saved = 0, unused, found = 0;
    __get_cpuid(1, &unused, &unused, &words[0], &unused);
    __get_cpuid_count(7, 0, &subleaves, &words[1], &words[2], &unused);
    if (subleaves) __get_cpuid_count(7, 1, &words[3], &unused, &unused, &unused);
    if (words[0] & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
    for (size_t n = 0; n < COUNT(PLACES); n++)
        if ((words[PLACES[n].word] >> PLACES[n].bit & 1) && (saved & PLACES[n].saved) == PLACES[n].saved)
            found |= 1u << n;
    return found;
}
#else
static const char ARCHITECTURE[] = "aarch64";

static unsigned cpu_features(void) {
    unsigned long found = getauxval(AT_HWCAP);
    return (found & HWCAP_ASIMD ? (unsigned)ARM_SIMD : 0) | (found & HWCAP_ASIMDDP ? (unsigned)ARM_DOT : 0);
}
#endif

static const target *target_named(bytes name) {
    for (size_t n = 0; n < COUNT(TARGETS); n++)
        if (spells(name, TARGETS[n].name)) return &TARGETS[n];
    return NULL;
}

static bool is_variant(const target *which) { return which && strcmp(which->name, which->baseline); }

static void say_missing(farm_error *error, const target *which, unsigned features) {
    const char *separator = "";
    say(error, "\n  %s needs ", which->name);
    if (strcmp(which->architecture, ARCHITECTURE)) say(error, "an %s CPU", which->architecture);
    for (size_t n = 0; n < COUNT(FEATURES) && !strcmp(which->architecture, ARCHITECTURE); n++)
        if ((which->needs & ~features) >> n & 1) {
            say(error, "%s%s", separator, FEATURES[n]);
            separator = ", ";
        }
    say(error, ", which this %s machine lacks", ARCHITECTURE);
}

/* Ends a message that has listed a bundle's targets. `built` has a bit for each of TARGETS. */
static bool fail_on_this_cpu(farm_error *error, unsigned built, unsigned features) {
    const char *best = NULL;
    say(error, ", but this machine runs ");
    for (size_t n = COUNT(TARGETS); n--;)
        if (!is_variant(&TARGETS[n]) && !(TARGETS[n].needs & ~features)) {
            say(error, "%s%s", best ? ", " : "", TARGETS[n].name);
            best = best ? best : TARGETS[n].name;
        }
    if (!best) say(error, "no target");
    for (size_t n = 0; n < COUNT(TARGETS); n++)
        if ((built >> n & 1) && !is_variant(&TARGETS[n])) say_missing(error, &TARGETS[n], features);
    if (!built) say(error, "\n  the runtime for C runs only CPU targets");
    if (best) say(error, "\n  hint: build it with --target %s", best);
    return fail(error, FARM_UNSUPPORTED, "");
}

/* ---------------------------------------------------------------------------------------------- threads */

/* The first two numbers of a control group's file. Gives how many there are. */
static int read_numbers(const char *mount, const char *group, const char *name, long long numbers[2]) {
    char path[PATH_MAX + 64];
    int count = 0;
    FILE *file = NULL;
    if (snprintf(path, sizeof path, "%s%s/%s", mount, group, name) < (int)sizeof path)
        file = fopen(path, "re");
    if (file) {
        count = fscanf(file, "%18lld %18lld", &numbers[0], &numbers[1]);
        fclose(file);
    }
    return count;
}

/* The least of `cpus` and the quotas, rounded up, of this process's control groups and those above them. */
static long long within_quotas(long long cpus) {
    char line[PATH_MAX];
    FILE *file = fopen("/proc/self/cgroup", "re");
    while (file && fgets(line, sizeof line, file)) {
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group) continue;
        bool is_version_2 = group == controllers + 1;
        *controllers = *group = ',';
        char *found = strstr(controllers, ",cpu,");
        if (!is_version_2 && (!found || found > group)) continue;
        group++;
        for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
            long long limit[3] = {0, 0, 0}; /* the quota and the period; no limit is "max" or -1 */
            *end = '\0';
            if (is_version_2)
                read_numbers("/sys/fs/cgroup", group, "cpu.max", limit);
            else if (read_numbers("/sys/fs/cgroup/cpu", group, "cpu.cfs_quota_us", limit) > 0)
                read_numbers("/sys/fs/cgroup/cpu", group, "cpu.cfs_period_us", limit + 1);
            if (limit[0] > 0 && limit[1] > 0 && (limit[0] - 1) / limit[1] < cpus)
                cpus = (limit[0] - 1) / limit[1] + 1;
        }
    }
    if (file) fclose(file);
    return cpus;
}

/* What the caller asks for, else FARM_THREADS, else what this process may use. 0 on failure. */
static int thread_count(int requested, farm_error *error) {
    const char *text = requested ? NULL : getenv("FARM_THREADS");
    long long count = requested;
    if (text && text[strspn(text, " ")]) {
        char *end;
        count = strtoll(text, &end, 10);
        count = end[strspn(end, " ")] ? 0 : count;
    } else if (!requested) {
        cpu_set_t allowed;
        return (int)within_quotas(sched_getaffinity(0, sizeof allowed, &allowed) ? MAX_THREADS
                                                                                 : CPU_COUNT(&allowed));
    }
    if (1 <= count && count <= MAX_THREADS) return (int)count;
    say(error, "%s must be a whole number from 1 to %d, not ", text ? "FARM_THREADS" : "threads",
        MAX_THREADS);
    if (text)
        say_name(error, text);
    else
        say(error, "%d", requested);
    return fail(error, FARM_BAD_ARGUMENT, "");
}

/* A runner's code and one pool of its threads. Two pools would spin on each other's cores, so programs share
 * them. The workers never end, and so neither is freed. */
typedef struct pool {
    struct pool *next;
    block *blocks;
    pid_t process; /* a forked child has none of the threads, and starts its own */
    bytes code;
    int64_t *head; /* abi.ThreadPool */
} pool;

static pthread_mutex_t pools_lock = PTHREAD_MUTEX_INITIALIZER;
static pool *pools;

typedef struct runner {
    bytes image;
    uint64_t entries[RUNNER_ENTRIES];
} runner;

static void start_workers(const pool *made, const runner *code, int threads) {
    void *(*work)(void *) = (void *(*)(void *))((uintptr_t)made->code.at + code->entries[RUNNER_WORKER]);
    sigset_t all, before;
    made->head[0] = threads;
    made->head[1] = ADDRESS(&syscall);
    made->head[2] = ADDRESS(&sched_yield);
    made->head[3] = ADDRESS(&clock_gettime);
    sigfillset(&all); /* which the workers inherit, so that the program's own threads get its signals */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (int n = 1; n < threads; n++) {
        pthread_t thread;
        /* If the system refuses a thread, the others take its share of each loop. */
        if (!pthread_create(&thread, NULL, work, made->head)) pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* The caller holds `pools_lock`. NULL on failure. */
static const pool *pool_for(const runner *code, int threads, farm_error *error) {
    block *blocks = NULL;
    pool *found = pools;
    while (found && !(found->process == getpid() && found->head[0] == threads &&
                      found->code.size == code->image.size &&
                      !memcmp(found->code.at, code->image.at, code->image.size)))
        found = found->next;
    if (found) return found;
    size_t size = POOL_LINE * (POOL_LINES + (size_t)threads + 1);
    unsigned char *head = (unsigned char *)allocate_in(&blocks, size, true, error);
    found = head ? (pool *)allocate_in(&blocks, sizeof(pool), true, error) : NULL;
    if (!found || !(found->code.at = map_code(code->image, error))) {
        free_blocks(blocks);
        return NULL;
    }
    found->next = pools;
    found->blocks = blocks;
    found->process = getpid();
    found->code.size = code->image.size;
    found->head = (int64_t *)(void *)(head + (0 - (uintptr_t)head) % POOL_LINE);
    start_workers(found, code, threads);
    return pools = found;
}

/* --------------------------------------------------------------------------------------------- checksum */

static const uint64_t PRIMES[] = {0x9E3779B185EBCA87u, 0xC2B2AE3D27D4EB4Fu, 0x165667B19E3779F9u,
                                  0x85EBCA77C2B2AE63u, 0x27D4EB2F165667C5u};

/* Macros, so that even a build without optimisation checks a large bundle quickly. */
#define ROTATED(word, bits) ((word) << (bits) | (word) >> (64 - (bits)))
#define ABSORB(lane, word) ((lane) += (word) * PRIMES[1], (lane) = ROTATED(lane, 31) * PRIMES[0])

/* Little-endian, as both architectures are. */
static uint64_t number_at(const unsigned char *at, size_t size) {
    uint64_t number = 0;
    memcpy(&number, at, size);
    return number;
}

static uint64_t scrambled(uint64_t word) {
    uint64_t lane = 0;
    return ABSORB(lane, word);
}

static uint64_t xxh64(bytes data, uint64_t seed) {
    const unsigned char *at = data.at, *end = at + data.size;
    uint64_t hash = seed + PRIMES[4];
    if (data.size >= 32) {
        uint64_t a = seed + PRIMES[0] + PRIMES[1], b = seed + PRIMES[1], c = seed, d = seed - PRIMES[0];
        for (uint64_t words[4]; end - at >= 32; at += 32) {
            memcpy(words, at, sizeof words);
            ABSORB(a, words[0]), ABSORB(b, words[1]), ABSORB(c, words[2]), ABSORB(d, words[3]);
        }
        const uint64_t lanes[] = {a, b, c, d};
        hash = ROTATED(a, 1) + ROTATED(b, 7) + ROTATED(c, 12) + ROTATED(d, 18);
        for (size_t n = 0; n < COUNT(lanes); n++) hash = (hash ^ scrambled(lanes[n])) * PRIMES[0] + PRIMES[3];
    }
    hash += data.size;
    for (; end - at >= 8; at += 8) {
        hash ^= scrambled(number_at(at, 8));
        hash = ROTATED(hash, 27) * PRIMES[0] + PRIMES[3];
    }
    for (; end - at >= 4; at += 4) {
        hash ^= number_at(at, 4) * PRIMES[0];
        hash = ROTATED(hash, 23) * PRIMES[1] + PRIMES[2];
    }
    for (; at < end; at++) {
        hash ^= *at * PRIMES[4];
        hash = ROTATED(hash, 11) * PRIMES[0];
    }
    hash = (hash ^ hash >> 33) * PRIMES[1];
    hash = (hash ^ hash >> 29) * PRIMES[2];
    return hash ^ hash >> 32;
}

/* ----------------------------------------------------------------------------------------- the container */

#define REMAKE "\n  hint: copy the bundle again, or build it again with farm submit"
#define UPGRADE "\n  hint: it is newer: upgrade kernel-farm"
enum { PREFIX_VERSIONS = 8, PREFIX_CHECKSUM = 16, PREFIX_FILE_SIZE = 24, PREFIX_DIRECTORY = 32 };

static uint64_t checksum_of(bytes file) {
    bytes rest = bytes_at(file.at + PREFIX_FILE_SIZE, file.size - PREFIX_FILE_SIZE);
    return xxh64(rest, number_at(file.at + PREFIX_VERSIONS, 8));
}

static bool reaches(bytes file, uint64_t end, farm_error *error) {
    if (file.size >= end) return true;
    say(error, "the bundle is truncated: it ends at byte ");
    say_count(error, file.size);
    say(error, " of ");
    say_count(error, end);
    return fail(error, FARM_BAD_BUNDLE, REMAKE);
}

static bool is_known(uint64_t version, uint64_t newest, const char *format, farm_error *error) {
    if (1 <= version && version <= newest) return true;
    say(error, "it has version %" PRIu64 " of the %s, but this kernel-farm reads ", version, format);
    say(error, newest == 1 ? "version %" PRIu64 : "versions 1 to %" PRIu64, newest);
    return fail(error, FARM_UNSUPPORTED, version ? UPGRADE : "\n  hint: make it again");
}

static bool check_container(bytes file, farm_error *error) {
    static const char MAGIC[] = "\211FARM\r\n\032";
    if (!file.size) return fail(error, FARM_BAD_BUNDLE, "the file is empty" REMAKE);
    if (memcmp(file.at, MAGIC, file.size < 8 ? file.size : 8))
        return fail(error, FARM_BAD_BUNDLE,
                    "not a bundle\n  hint: farm submit -o DIR makes a bundle from a model");
    if (!reaches(file, PREFIX_SIZE, error)) return false;
    uint64_t version = number_at(file.at + PREFIX_VERSIONS, 4);
    if (!is_known(version, BUNDLE_VERSION, "bundle format", error) ||
        !is_known(number_at(file.at + PREFIX_VERSIONS + 4, 4), CONVENTION_VERSION, "calling convention",
                  error))
        return false;
    if (version == 1)
        return fail(error, FARM_UNSUPPORTED,
                    "it is a bundle of release 0.1, which only Python can run"
                    "\n  hint: build it again with farm submit, or convert it with farm.load(OLD).save(NEW)");
    if (!reaches(file, number_at(file.at + PREFIX_FILE_SIZE, 8), error)) return false;
    return checksum_of(file) == number_at(file.at + PREFIX_CHECKSUM, 8) ||
           fail(error, FARM_BAD_BUNDLE, "the bundle is damaged: it does not match its checksum" REMAKE);
}

/* ------------------------------------------------------------------------------------------ MessagePack */

/* Reads the kinds of value that a directory has. After a fault, every value is 0 or empty. */
typedef struct reader {
    bytes rest;
    bool is_bad;
} reader;

static void expect(reader *in, bool condition) {
    if (!condition) in->is_bad = true, in->rest.size = 0;
}

static bytes take(reader *in, uint64_t size) {
    expect(in, size <= in->rest.size);
    bytes taken = bytes_at(in->rest.at, in->is_bad ? 0 : size);
    in->rest = bytes_at(taken.at + taken.size, in->rest.size - taken.size);
    return taken;
}

static uint64_t take_big_endian(reader *in, unsigned size) {
    bytes taken = take(in, size);
    uint64_t number = 0;
    for (size_t n = 0; n < taken.size; n++) number = number << 8 | taken.at[n];
    return number;
}

/* A number or a length. One below `small_count` is added to the tag `small`. Others follow one of `tags`
 * tags from `large` on, in `width` bytes for the first tag, and twice as many for each later one. */
static uint64_t take_head(reader *in, unsigned small, unsigned small_count, unsigned large, unsigned tags,
                          unsigned width) {
    unsigned tag = (unsigned)take_big_endian(in, 1);
    if (!in->is_bad && tag - small < small_count) return tag - small;
    expect(in, tag - large < tags);
    return in->is_bad ? 0 : take_big_endian(in, width << (tag - large));
}

static uint64_t take_below(reader *in, uint64_t limit) {
    uint64_t number = take_head(in, 0x00, 128, 0xcc, 4, 1);
    expect(in, number < limit);
    return in->is_bad ? 0 : number;
}

static size_t take_list(reader *in) {
    uint64_t count = take_head(in, 0x90, 16, 0xdc, 2, 2);
    expect(in, count <= in->rest.size);
    return in->is_bad ? 0 : count;
}

static void take_record(reader *in, size_t fields) { expect(in, take_list(in) == fields); }
static bytes take_text(reader *in) { return take(in, take_head(in, 0xa0, 32, 0xd9, 3, 1)); }
static bytes take_binary(reader *in) { return take(in, take_head(in, 0, 0, 0xc4, 3, 1)); }
static bool take_flag(reader *in) { return take_head(in, 0xc2, 2, 0, 0, 0); }

static bool is_at_text(const reader *in) {
    return in->rest.size && (in->rest.at[0] >> 5 == 0xa0 >> 5 || in->rest.at[0] - 0xd9u < 3);
}

static bytes take_span(reader *in, bytes file) {
    take_record(in, 2);
    uint64_t offset = take_below(in, file.size + 1);
    return bytes_at(file.at + offset, take_below(in, file.size - offset + 1));
}

/* --------------------------------------------------------------------------------------------- programs */

typedef struct port {
    farm_port declared;
    size_t address, sizes; /* registers */
} port;

/* Registers, and the memory that they point to. */
typedef struct machine {
    struct machine *next; /* among the idle */
    block *blocks;
    int64_t *registers; /* which follow it */
} machine;

struct farm_program {
    block *blocks;
    bytes kernels, file; /* the file is mapped as long as `descriptor` is open */
    int descriptor;
    uint64_t checksum;
    const char *path;
    const target *chosen;
    runner runner_code;
    farm_options options;

    int64_t *registers; /* their first values */
    size_t register_count, entries[ENTRIES], layout[LAYOUT], input_count, output_count;
    port *inputs, *outputs;
    reader faults;
    bool has_state;
    int64_t runs;      /* atomic */
    uint64_t modified; /* atomic: the file's time of modification */

    pthread_mutex_t lock; /* of what follows */
    const pool *threads;
    machine *idle;
};

struct farm_session {
    farm_program *program;
    machine *state;
    bool is_in_use; /* atomic */
};

#define UNARY(function) {(void (*)(void))(double (*)(double))function}
#define BINARY(function) {(void (*)(void))(double (*)(double, double))function}
static const struct {
    void (*function)(void);
} MATH_FUNCTIONS[] = {
    UNARY(exp),    UNARY(log),  UNARY(tanh), UNARY(erf),   BINARY(pow),  BINARY(fmod), UNARY(expm1),
    UNARY(log1p),  UNARY(sin),  UNARY(cos),  UNARY(tan),   UNARY(asin),  UNARY(acos),  UNARY(atan),
    BINARY(atan2), UNARY(sinh), UNARY(cosh), UNARY(asinh), UNARY(acosh), UNARY(atanh),
};

/* ---------------------------------------------------------------------------------------- the directory */

typedef struct image {
    bytes code;
    reader entries;
} image;

static image take_image(reader *in, bytes file) {
    image taken;
    take_record(in, 2);
    taken.code = take_span(in, file);
    taken.entries = *in;
    for (size_t n = take_list(in); n--;) take_below(in, taken.code.size);
    return taken;
}

/* Gives the runner and the kernels of the best target that this CPU runs. */
static bool take_targets(reader *in, farm_program *program, image chosen[2], farm_error *error) {
    unsigned built = 0, features = cpu_features();
    farm_error refusal = *error;
    const char *separator = "the code is built for ";
    for (size_t n = take_list(in); n-- && !in->is_bad;) {
        take_record(in, 2);
        bytes name = take_text(in);
        const target *named = target_named(name);
        size_t count = take_list(in);
        expect(in, count == 2 || (!count && !named));
        bool is_best = named && !(named->needs & ~features) && (!program->chosen || named > program->chosen);
        for (size_t k = 0; k < count && !in->is_bad; k++) {
            image taken = take_image(in, program->file);
            if (is_best) chosen[k] = taken;
        }
        program->chosen = is_best ? named : program->chosen;
        built |= named ? 1u << (named - TARGETS) : 0;
        if (!is_variant(named)) {
            say(&refusal, "%s", separator);
            say_text(&refusal, name);
            separator = ", ";
        }
    }
    if (program->chosen || in->is_bad) return true;
    *error = refusal;
    return fail_on_this_cpu(error, built, features);
}

static const char *take_name(reader *in, farm_program *program, farm_error *error) {
    const char *name = (const char *)copy_into(&program->blocks, take_text(in), error);
    expect(in, name);
    return name;
}

static size_t take_register(reader *in, const farm_program *program, size_t following) {
    size_t number = take_below(in, program->register_count);
    expect(in, following < program->register_count - number);
    return number;
}

static port *take_ports(reader *in, farm_program *program, size_t *count, farm_error *error) {
    *count = take_list(in);
    port *ports = (port *)allocate_in(&program->blocks, *count * sizeof(port), true, error);
    expect(in, ports);
    for (size_t n = 0; n < *count && !in->is_bad; n++) {
        farm_port *declared = &ports[n].declared;
        take_record(in, 5);
        declared->name = take_name(in, program, error);
        bytes dtype = take_text(in);
        for (size_t k = 1; k < COUNT(DTYPES); k++)
            if (spells(dtype, DTYPES[k].name)) declared->dtype = (farm_dtype)k;
        size_t rank = take_list(in);
        expect(in, declared->dtype && rank <= FARM_MAX_RANK);
        declared->rank = in->is_bad ? 0 : (int)rank;
        for (int axis = 0; axis < declared->rank; axis++) {
            declared->dims[axis] = is_at_text(in) ? take_name(in, program, error) : NULL;
            declared->shape[axis] = declared->dims[axis] ? FARM_DYNAMIC : (int64_t)take_below(in, INT64_MAX);
        }
        ports[n].address = take_register(in, program, 0);
        ports[n].sizes = take_register(in, program, rank);
    }
    return ports;
}

/* Adds a text to the message, with the registers' values, after `lead` unless it is empty. Gives whether it
 * was not. Without a message, this only checks the text. */
static bool take_template(reader *in, const farm_program *program, const int64_t *registers, const char *lead,
                          farm_error *message) {
    size_t count = take_list(in);
    if (message && count) say(message, "%s", lead);
    for (size_t n = 0; n < count; n++)
        if (is_at_text(in)) {
            bytes text = take_text(in);
            if (message) say_text(message, text);
        } else {
            size_t number = take_register(in, program, 0);
            if (message) say(message, "%" PRId64, registers[number]);
        }
    return count;
}

static const char *status_text(int status) {
    return status == STATUS_BAD_INDEX       ? "an index is out of range"
           : status == STATUS_NEGATIVE_SIZE ? "the inputs are too small: a dimension would be negative"
                                            : "a kernel failed with an unknown status";
}

/* Finds why the code stopped at its counter, adds that to the message, and gives the cause and the hint.
 * Without a message, this only checks all the faults. */
static unsigned take_fault(reader *in, const farm_program *program, const int64_t *registers, int status,
                           farm_error *message, bytes *hint) {
    for (size_t n = take_list(in); n--;) {
        take_record(in, 6);
        int64_t last = (int64_t)take_below(in, INT64_MAX);
        farm_error *out = message && last >= registers[R_COUNTER] ? message : NULL;
        unsigned cause = (unsigned)take_below(in, CAUSES);
        bytes place = take_text(in);
        if (out && place.size) say_text(out, place), say(out, ": ");
        if (!take_template(in, program, registers, "", out) && out) say(out, "%s", status_text(status));
        take_template(in, program, registers, "\n  ", out);
        *hint = take_text(in);
        if (out) return cause;
    }
    return CAUSE_DATA;
}

static void take_bytecode(reader *in, farm_program *program, farm_error *error) {
    take_record(in, 8);
    bytes code = take_binary(in), registers = take_binary(in), hint;
    program->register_count = registers.size / sizeof(int64_t);
    program->registers = (int64_t *)copy_into(&program->blocks, registers, error);
    void *instructions = copy_into(&program->blocks, code, error);
    expect(in, program->register_count >= FIXED_REGISTERS && program->registers && instructions);
    if (in->is_bad) return;
    program->registers[R_CODE] = ADDRESS(instructions);
    program->registers[R_MATH] = ADDRESS(MATH_FUNCTIONS);
    take_record(in, ENTRIES);
    for (size_t n = 0; n < ENTRIES; n++)
        program->entries[n] = take_below(in, code.size / (4 * sizeof(int64_t)));
    take_record(in, LAYOUT);
    for (size_t n = 0; n < LAYOUT; n++) program->layout[n] = take_register(in, program, 0);
    expect(in, program->layout[OF_WORKING] >= FIXED_REGISTERS);
    program->has_state = take_flag(in);
    program->inputs = take_ports(in, program, &program->input_count, error);
    program->outputs = take_ports(in, program, &program->output_count, error);
    program->faults = *in;
    take_fault(in, program, NULL, 0, NULL, &hint);
}

/* The registers for a list of addresses, which lie between two places of the layout. */
static int64_t *take_table(reader *in, const farm_program *program, size_t first, size_t *count) {
    *count = take_list(in);
    expect(in, program->layout[first] + *count == program->layout[first + 1]);
    *count = in->is_bad ? 0 : *count;
    return program->registers + program->layout[first];
}

/* Each step of a session streams all the weights, so those need huge pages, which a file seldom gets. */
static bool own_the_file(farm_program *program, farm_error *error) {
    void *copy = copy_into(&program->blocks, program->file, error);
    if (copy && program->descriptor >= 0) {
        munmap(POINTER(program->file.at), program->file.size);
        close(program->descriptor);
        program->descriptor = -1;
    }
    program->file.at = copy ? (const unsigned char *)copy : program->file.at;
    return copy;
}

/* The runner is only kept. It is mapped with its pool, by the first run. */
static bool map_target(farm_program *program, image *its_runner, image *kernels, farm_error *error) {
    runner *kept = &program->runner_code;
    kept->image = bytes_at(copy_into(&program->blocks, its_runner->code, error), its_runner->code.size);
    program->kernels = bytes_at(kept->image.at ? map_code(kernels->code, error) : NULL, kernels->code.size);
    if (!program->kernels.at || take_list(&its_runner->entries) < RUNNER_ENTRIES) return false;
    for (size_t n = 0; n < RUNNER_ENTRIES; n++)
        kept->entries[n] = take_below(&its_runner->entries, INT64_MAX);
    size_t count;
    int64_t *table = take_table(&kernels->entries, program, OF_KERNELS, &count);
    for (size_t n = 0; n < count; n++)
        table[n] = ADDRESS(program->kernels.at + take_below(&kernels->entries, INT64_MAX));
    return !kernels->entries.is_bad;
}

static void take_weights(reader *in, farm_program *program, farm_error *error) {
    bool stays_mapped = program->descriptor >= 0 && !program->has_state && program->file.size >= MAPPED_BYTES;
    expect(in, stays_mapped || own_the_file(program, error));
    size_t count;
    int64_t *table = take_table(in, program, OF_WEIGHTS, &count);
    for (size_t n = 0; n < count; n++) table[n] = ADDRESS(take_span(in, program->file).at);
}

static bool read_directory(farm_program *program, farm_error *error) {
    reader whole = {program->file, false}, in = whole;
    take(&whole, number_at(program->file.at + PREFIX_DIRECTORY, 8));
    /* A copy, as messages are made from it, and the file may have changed by then. */
    if (!(in.rest.at = (const unsigned char *)copy_into(&program->blocks, whole.rest, error))) return false;
    in.rest.size = whole.rest.size;

    program->checksum = number_at(program->file.at + PREFIX_CHECKSUM, 8);
    size_t fields = take_list(&in);
    if (take_list(&in)) {
        say(error, "it requires the feature \"");
        say_text(error, take_text(&in));
        say(error, "\", which this kernel-farm does not know in version %d of the bundle format",
            BUNDLE_VERSION);
        return fail(error, FARM_UNSUPPORTED, UPGRADE);
    }
    expect(&in, fields >= 4);
    image images[2];
    memset(images, 0, sizeof images);
    if (!take_targets(&in, program, images, error)) return false;
    take_bytecode(&in, program, error);

    if (!in.is_bad) expect(&in, map_target(program, &images[0], &images[1], error));
    if (!in.is_bad) take_weights(&in, program, error);
    if (error->status) return false;
    return !in.is_bad ||
           fail(error, FARM_BAD_BUNDLE, "the bundle is damaged: its directory is malformed" REMAKE);
}

/* ---------------------------------------------------------------------------------------------- loading */

static uint64_t modified_at(const struct stat *status) {
    return (uint64_t)status->st_mtim.tv_sec * 1000000000 + (uint64_t)status->st_mtim.tv_nsec;
}

static bool map_file(farm_program *program, const char *path, farm_error *error) {
    static const char CANNOT[] = "cannot read the bundle";
    struct stat status;
    if (!(program->path = (const char *)copy_into(&program->blocks, bytes_at(path, strlen(path)), error)))
        return false;
    program->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (program->descriptor < 0 || fstat(program->descriptor, &status))
        return fail_in_system(error, FARM_UNREADABLE, CANNOT);
    if (!S_ISREG(status.st_mode)) {
        errno = S_ISDIR(status.st_mode) ? EISDIR : EINVAL;
        return fail_in_system(error, FARM_UNREADABLE, CANNOT);
    }
    size_t size = (size_t)status.st_size;
    void *pages =
        size ? mmap(NULL, size, PROT_READ, MAP_SHARED | MAP_POPULATE, program->descriptor, 0) : NULL;
    if (pages == MAP_FAILED) return fail_in_system(error, FARM_UNREADABLE, CANNOT);
    program->file = bytes_at(pages, size);
    program->modified = modified_at(&status);
    return true;
}

/* From `path`, or else from `contents`. */
static farm_status load(const char *path, bytes contents, const farm_options *options, farm_program **result,
                        farm_error *error) {
    farm_error spare;
    error = cleared(error, &spare);
    if (result) *result = NULL;
    if (!result || (!path && !contents.at)) return fail_on_null(error), error->status;
    int threads = thread_count(options ? options->threads : 0, error);
    if (!threads) return error->status;
    farm_program *program = (farm_program *)calloc(1, sizeof *program);
    if (!program) return fail_to_allocate(error, sizeof *program), error->status;
    pthread_mutex_init(&program->lock, NULL);
    if (options) program->options = *options;
    program->options.threads = threads;
    program->descriptor = -1;
    program->file = contents;
    if (path) say_name(error, path), say(error, ": ");
    if ((!path || map_file(program, path, error)) && check_container(program->file, error) &&
        read_directory(program, error))
        *result = program, cleared(error, &spare);
    else
        farm_free(program);
    return error->status;
}

farm_status farm_load(const char *path, const farm_options *options, farm_program **program,
                      farm_error *error) {
    return load(path, bytes_at(NULL, 0), options, program, error);
}

farm_status farm_load_memory(const void *contents, size_t size, const farm_options *options,
                             farm_program **program, farm_error *error) {
    return load(NULL, bytes_at(contents, size), options, program, error);
}

static void free_machines(machine *list) {
    while (list) {
        machine *next = list->next;
        free_blocks(list->blocks);
        free(list);
        list = next;
    }
}

void farm_free(farm_program *program) {
    if (!program) return;
    if (program->descriptor >= 0) {
        if (program->file.at) munmap(POINTER(program->file.at), program->file.size);
        close(program->descriptor);
    }
    if (program->kernels.at) munmap(POINTER(program->kernels.at), program->kernels.size + 1);
    free_machines(program->idle);
    free_blocks(program->blocks);
    pthread_mutex_destroy(&program->lock);
    free(program);
}

size_t farm_input_count(const farm_program *program) { return program ? program->input_count : 0; }
size_t farm_output_count(const farm_program *program) { return program ? program->output_count : 0; }
const char *farm_target(const farm_program *program) { return program ? program->chosen->baseline : NULL; }
bool farm_has_state(const farm_program *program) { return program && program->has_state; }

const farm_port *farm_input_port(const farm_program *program, size_t index) {
    return index < farm_input_count(program) ? &program->inputs[index].declared : NULL;
}

const farm_port *farm_output_port(const farm_program *program, size_t index) {
    return index < farm_output_count(program) ? &program->outputs[index].declared : NULL;
}

/* --------------------------------------------------------------------------------------------- bytecode */

static machine *new_machine(const farm_program *program, const int64_t *registers, farm_error *error) {
    size_t size = program->register_count * sizeof *registers;
    machine *made = (machine *)calloc(1, sizeof(machine) + size);
    if (made)
        made->registers = (int64_t *)memcpy(made + 1, registers, size);
    else
        fail_to_allocate(error, size);
    return made;
}

/* A mapped file shows whatever is written over it. */
static bool is_unchanged(farm_program *program, farm_error *error) {
    struct stat now;
    if (program->descriptor < 0 || fstat(program->descriptor, &now)) return true;
    if ((size_t)now.st_size == program->file.size) {
        if (modified_at(&now) == __atomic_load_n(&program->modified, __ATOMIC_RELAXED)) return true;
        if (checksum_of(program->file) == program->checksum) {
            __atomic_store_n(&program->modified, modified_at(&now), __ATOMIC_RELAXED);
            return true;
        }
    }
    say_name(error, program->path);
    return fail(error, FARM_BAD_BUNDLE,
                ": the file was overwritten after it was loaded\n  hint: load it again; "
                "to replace a file that is in use, copy beside it and rename the copy");
}

/* The threads start with the first run, so loading runs no code. The caller holds the program's lock. */
static bool has_threads(farm_program *program, farm_error *error) {
    if (!program->threads || program->threads->process != getpid()) {
        pthread_mutex_lock(&pools_lock);
        program->threads = pool_for(&program->runner_code, program->options.threads, error);
        pthread_mutex_unlock(&pools_lock);
    }
    return program->threads;
}

/* One call of the bytecode. */
typedef struct call {
    farm_program *program;
    int64_t *registers;
    block **working, **state;
    farm_output *outputs;
    farm_error *error;
} call;

/* Follows the code from its counter on, and gives the runner's status. */
CALLS_GENERATED_CODE static int advance(const call *it) {
    const farm_program *program = it->program;
    uintptr_t code = (uintptr_t)program->threads->code.at;
    it->registers[R_PARALLEL] = (int64_t)(code + program->runner_code.entries[RUNNER_PARALLEL]);
    it->registers[R_THREADS] = program->options.threads;
    it->registers[R_POOL] = ADDRESS(program->threads->head);
    it->registers[R_REGISTERS] = ADDRESS(it->registers);
    return ((int (*)(int64_t *))(code + program->runner_code.entries[RUNNER_RUN]))(it->registers);
}

static bool fail_in_code(const call *it, int status) {
    static const farm_status STATUSES[CAUSES] = {FARM_BAD_INPUT, FARM_RUN_FAILED, FARM_BAD_STATE,
                                                 FARM_NEEDS_RESET};
    farm_error *error = it->error;
    if (status == STOP_OVERFLOW)
        return fail(error, FARM_BAD_INPUT, "at these sizes, a tensor is too large to address");
    if (status == STOP_UNKNOWN_OPCODE)
        return fail(error, FARM_UNSUPPORTED,
                    "the bundle's runner does not know an opcode\n  hint: build it again with farm submit");
    reader faults = it->program->faults;
    bytes hint = bytes_at(NULL, 0), unused;
    unsigned cause = take_fault(&faults, it->program, it->registers, status, error, &hint);
    it->registers[R_COUNTER] = (int64_t)it->program->entries[AT_EXPLAIN];
    if (cause == CAUSE_INPUT && advance(it) == STOP_UNMET) {
        say(error, "\n  ");
        faults = it->program->faults;
        take_fault(&faults, it->program, it->registers, status, error, &unused);
    }
    if (hint.size) say(error, "\n  hint: "), say_text(error, hint);
    return fail(error, STATUSES[cause], "");
}

/* Gives an output that is not in the caller's own memory a larger block. */
static bool enlarge(farm_output *output, uint64_t size) {
    farm_error unused;
    farm_release(output, 1);
    block *allocated = new_block(size, false, cleared(NULL, &unused));
    if (allocated) {
        output->allocated = allocated;
        output->data = allocated->at;
        output->capacity = size;
    }
    return allocated;
}

static bool place_output(const call *it, size_t n) {
    const port *which = &it->program->outputs[n];
    const int64_t *shape = it->registers + which->sizes + 1;
    farm_output *output = &it->outputs[n];
    uint64_t size = tensor_bytes(which->declared.dtype, which->declared.rank, shape);
    bool is_ours = !output->data || (output->allocated && ((block *)output->allocated)->at == output->data);
    bool fits = (output->data && size <= output->capacity) || (is_ours && enlarge(output, size));
    output->dtype = which->declared.dtype;
    output->rank = which->declared.rank;
    memcpy(output->shape, shape, (size_t)output->rank * sizeof *shape);
    output->size = size;
    it->registers[which->address] = ADDRESS(output->data);
    if (fits) return true;
    say_place(it->error, "output", &which->declared);
    say(it->error, "its shape would be ");
    say_shape(it->error, which->declared.rank, shape, NULL);
    say(it->error, ": ");
    if (is_ours) return fail_to_allocate(it->error, size);
    say(it->error, "that takes %" PRIu64 " bytes, but its capacity is %zu", size, output->capacity);
    return fail(it->error, FARM_NO_ROOM, "");
}

static bool draw_seed(const call *it) {
    farm_program *program = it->program;
    memcpy(&it->registers[R_A], &program->options.seed, sizeof(int64_t));
    it->registers[R_B] = __atomic_fetch_add(&program->runs, 1, __ATOMIC_RELAXED);
    return program->options.has_seed || getrandom(&it->registers[R_A], sizeof(int64_t), 0) > 0 ||
           fail_in_system(it->error, FARM_UNSUPPORTED, "the system gives no seed for the random ops");
}

/* Replaces the size in a register with the address of that many bytes. */
static bool allocate_for(const call *it, int64_t *size, block **list) {
    return (*size = ADDRESS(allocate_in(list, (uint64_t)*size, list == it->state, it->error)));
}

static bool serve(const call *it) {
    int64_t *registers = it->registers;
    switch (registers[R_REQUEST]) {
    case ASK_OUTPUT:
        return place_output(it, (size_t)registers[R_A]);
    case ASK_SEED:
        return draw_seed(it);
    case ASK_ALLOCATE:
        return allocate_for(it, &registers[R_A], it->working);
    case ASK_ALLOCATE_STATE:
        return allocate_for(it, &registers[R_A], it->state);
    case ASK_FREE:
        free_from(it->working, registers[R_A]);
        free_from(it->state, registers[R_A]);
        return true;
    case ASK_COPY:
        if (registers[R_C]) memmove(POINTER(registers[R_A]), POINTER(registers[R_B]), (size_t)registers[R_C]);
        return true;
    default:
        return fail(it->error, FARM_UNSUPPORTED, "the bundle makes a request that is not known" UPGRADE);
    }
}

static bool execute(const call *it, int entry) {
    int64_t *registers = it->registers;
    registers[R_COUNTER] = (int64_t)it->program->entries[entry];
    for (;;) {
        int status = advance(it);
        if (status == STATUS_NEEDS_SCRATCH) {
            free_from(it->working, registers[R_SCRATCH]);
            registers[R_SCRATCH_SIZE] = 0;
            registers[R_SCRATCH] = registers[R_SCRATCH_NEEDED];
            if (!allocate_for(it, &registers[R_SCRATCH], it->working)) return false;
            registers[R_SCRATCH_SIZE] = registers[R_SCRATCH_NEEDED];
        } else if (status && status != STOP_PAUSED) {
            return fail_in_code(it, status);
        } else if (!status) {
            if (registers[R_REQUEST] == ASK_DONE) return true;
            if (!serve(it)) return false;
            registers[R_COUNTER]++;
        }
    }
}

/* ------------------------------------------------------------------------------------------------- runs */

static bool check_input(const farm_port *declared, const farm_input *input, farm_error *error) {
    bool is_whole = 0 <= input->rank && input->rank <= FARM_MAX_RANK && (input->shape || !input->rank);
    for (int axis = 0; is_whole && axis < input->rank; axis++) is_whole = input->shape[axis] >= 0;
    uint64_t size = is_whole ? tensor_bytes(input->dtype, input->rank, input->shape) : 0;
    if (is_whole && input->dtype == declared->dtype && input->rank == declared->rank && size == input->size &&
        (input->data || !size) && (uintptr_t)input->data % alignment_of(input->dtype) == 0)
        return true;
    say_place(error, "input", declared);
    if (input->dtype != declared->dtype) {
        say(error, "expected dtype %s, but got %s", farm_dtype_name(declared->dtype),
            farm_dtype_name(input->dtype));
    } else if (!is_whole) {
        say(error, "its shape must have 0 to %d sizes, none of them negative", FARM_MAX_RANK);
    } else if (input->rank != declared->rank) {
        say(error, "expected shape ");
        say_shape(error, declared->rank, declared->shape, declared->dims);
        say(error, ", but got ");
        say_shape(error, input->rank, input->shape, NULL);
    } else if (size != input->size) {
        say(error, "%s", farm_dtype_name(input->dtype));
        say_shape(error, input->rank, input->shape, NULL);
        say(error, " takes %" PRIu64 " bytes, but its size is %zu", size, input->size);
    } else {
        say(error, "its data is NULL, or is not aligned for %s", farm_dtype_name(input->dtype));
    }
    return fail(error, FARM_BAD_INPUT, "");
}

static bool overlaps(const farm_output *output, const void *data, size_t size) {
    uintptr_t a = (uintptr_t)output->data, b = (uintptr_t)data;
    return a && b && size && output->capacity && (a < b ? b - a < output->capacity : a - b < size);
}

static bool check_arguments(const farm_program *program, const farm_input *inputs, size_t input_count,
                            const farm_output *outputs, size_t output_count, farm_error *error) {
    if ((input_count && !inputs) || (output_count && !outputs)) return fail_on_null(error);
    if (input_count != program->input_count || output_count != program->output_count) {
        say(error, "the counts of inputs and outputs must be %zu and %zu, not %zu and %zu",
            program->input_count, program->output_count, input_count, output_count);
        return fail(error, FARM_BAD_ARGUMENT, "");
    }
    for (size_t n = 0; n < input_count; n++)
        if (!check_input(&program->inputs[n].declared, &inputs[n], error)) return false;
    for (size_t n = 0; n < output_count; n++) {
        const farm_port *declared = &program->outputs[n].declared;
        bool is_apart = true;
        for (size_t k = 0; k < input_count; k++)
            is_apart &= !overlaps(&outputs[n], inputs[k].data, inputs[k].size);
        for (size_t k = 0; k < n; k++)
            is_apart &= !overlaps(&outputs[n], outputs[k].data, outputs[k].capacity);
        if (!is_apart || (uintptr_t)outputs[n].data % alignment_of(declared->dtype)) {
            say_place(error, "output", declared);
            return fail(
                error, FARM_BAD_ARGUMENT,
                is_apart ? "its data is not aligned" : "its data overlaps an input or another output");
        }
    }
    return true;
}

static void take_working_memory(const farm_program *program, machine *taker, const machine *giver) {
    if (taker != giver)
        memcpy(taker->registers, giver->registers, program->layout[OF_WORKING] * sizeof(int64_t));
}

/* `session` has the state, if there is any. It borrows the working memory of an idle machine. */
static bool run(farm_program *program, machine *session, const farm_input *inputs, size_t input_count,
                farm_output *outputs, size_t output_count, farm_error *error) {
    if (!check_arguments(program, inputs, input_count, outputs, output_count, error) ||
        !is_unchanged(program, error))
        return false;
    pthread_mutex_lock(&program->lock);
    bool is_ready = has_threads(program, error);
    machine *idle = is_ready ? program->idle : NULL;
    if (idle) program->idle = idle->next;
    pthread_mutex_unlock(&program->lock);
    if (!is_ready || (!idle && !(idle = new_machine(program, program->registers, error)))) return false;

    machine *running = session ? session : idle;
    block *no_state = NULL;
    int64_t *registers = running->registers;
    call it = {program, registers, &idle->blocks, session ? &session->blocks : &no_state, outputs, error};
    take_working_memory(program, running, idle);
    for (size_t n = 0; n < input_count; n++) {
        registers[program->inputs[n].address] = ADDRESS(inputs[n].data);
        for (int axis = 0; axis < inputs[n].rank; axis++)
            registers[program->inputs[n].sizes + 1 + (size_t)axis] = inputs[n].shape[axis];
    }
    bool is_done = execute(&it, AT_RUN) && (!session || execute(&it, AT_COMMIT));
    for (size_t n = 0; n < output_count && is_done; n++) {
        /* If the rank varies, the shape is padded with leading 1s. */
        const port *which = &program->outputs[n];
        size_t rank = (size_t)registers[which->sizes], padding = (size_t)which->declared.rank - rank;
        outputs[n].rank = (int)rank;
        memcpy(outputs[n].shape, registers + which->sizes + 1 + padding, rank * sizeof(int64_t));
    }
    take_working_memory(program, idle, running);

    pthread_mutex_lock(&program->lock);
    idle->next = program->idle;
    program->idle = idle;
    pthread_mutex_unlock(&program->lock);
    return is_done;
}

farm_status farm_run(farm_program *program, const farm_input *inputs, size_t input_count,
                     farm_output *outputs, size_t output_count, farm_error *error) {
    farm_error spare;
    error = cleared(error, &spare);
    if (!program)
        fail_on_null(error);
    else if (program->has_state)
        fail(error, FARM_BAD_STATE, "the program has state\n  hint: call farm_session_new, and run that");
    else
        run(program, NULL, inputs, input_count, outputs, output_count, error);
    return error->status;
}

void farm_release(farm_output *outputs, size_t count) {
    for (size_t n = 0; outputs && n < count; n++) {
        free_blocks((block *)outputs[n].allocated);
        memset(&outputs[n], 0, sizeof *outputs);
    }
}

/* --------------------------------------------------------------------------------------------- sessions */

static farm_session *new_session(farm_program *program, const int64_t *registers, farm_error *error) {
    farm_session *session = (farm_session *)calloc(1, sizeof *session);
    if (!session) return fail_to_allocate(error, sizeof *session), session;
    session->program = program;
    if ((session->state = new_machine(program, registers, error))) return session;
    free(session);
    return NULL;
}

farm_status farm_session_new(farm_program *program, farm_session **session, farm_error *error) {
    farm_error spare;
    error = cleared(error, &spare);
    if (!program || !session) fail_on_null(error);
    if (session) *session = program ? new_session(program, program->registers, error) : NULL;
    return error->status;
}

void farm_session_free(farm_session *session) {
    if (session) free_machines(session->state);
    free(session);
}

/* Takes the session for this thread. If that succeeds, `leave` must follow. */
static bool enter(farm_session *session, farm_error *error) {
    if (!session) return fail_on_null(error);
    return !__atomic_test_and_set(&session->is_in_use, __ATOMIC_ACQUIRE) ||
           fail(error, FARM_BUSY,
                "another thread is using this session\n  hint: give each thread its own, or a copy");
}

static farm_status leave(farm_session *session, const farm_error *error) {
    __atomic_clear(&session->is_in_use, __ATOMIC_RELEASE);
    return error->status;
}

/* For the entries that launch no kernel. */
static bool execute_in(farm_session *session, int entry, farm_error *error) {
    farm_program *program = session->program;
    block *no_working = NULL;
    call it = {program, session->state->registers, &no_working, &session->state->blocks, NULL, error};
    pthread_mutex_lock(&program->lock);
    bool is_ready = has_threads(program, error);
    pthread_mutex_unlock(&program->lock);
    return is_ready && execute(&it, entry);
}

farm_status farm_session_run(farm_session *session, const farm_input *inputs, size_t input_count,
                             farm_output *outputs, size_t output_count, farm_error *error) {
    farm_error spare;
    if (!enter(session, error = cleared(error, &spare))) return error->status;
    run(session->program, session->state, inputs, input_count, outputs, output_count, error);
    return leave(session, error);
}

int64_t farm_session_length(const farm_session *session) {
    return session ? session->state->registers[session->program->layout[OF_LENGTH]] : 0;
}

farm_status farm_session_truncate(farm_session *session, int64_t length, farm_error *error) {
    farm_error spare;
    if (!enter(session, error = cleared(error, &spare))) return error->status;
    session->state->registers[R_A] = length;
    execute_in(session, AT_TRUNCATE, error);
    return leave(session, error);
}

farm_status farm_session_reset(farm_session *session, farm_error *error) {
    farm_error spare;
    if (!enter(session, error = cleared(error, &spare))) return error->status;
    free_blocks(session->state->blocks);
    session->state->blocks = NULL;
    memcpy(session->state->registers, session->program->registers,
           session->program->register_count * sizeof(int64_t));
    return leave(session, error);
}

farm_status farm_session_copy(farm_session *session, farm_session **copy, farm_error *error) {
    farm_error spare;
    error = cleared(error, &spare);
    if (!copy) return fail_on_null(error), error->status;
    *copy = NULL;
    if (!enter(session, error)) return error->status;
    farm_session *twin = new_session(session->program, session->state->registers, error);
    if (twin && execute_in(twin, AT_COPY, error))
        *copy = twin;
    else
        farm_session_free(twin);
    return leave(session, error);
}
