/* Kernel Farm's runtime for C and C++: loads a bundle, and runs it on this machine's CPU.
 *
 *     cc -O2 -I DIR main.c DIR/farm.c -lm -pthread
 *
 * DIR is what get_include() gives, in the Python package farm or farm_runtime.
 * A function that can fail returns a farm_status, and describes the failure in `error` unless that is NULL.
 * None prints or aborts. A bundle holds machine code, so load only those that you trust.
 */
#ifndef FARM_H
#define FARM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FARM_MAX_RANK 32
#define FARM_DYNAMIC (-1)

typedef enum farm_status {
    FARM_OK = 0,
    FARM_BAD_ARGUMENT = 1, /* a null pointer, a wrong count or option, or a misplaced output */
    FARM_UNREADABLE = 2,   /* the system cannot open or map the file */
    FARM_BAD_BUNDLE = 3,   /* truncated, damaged, overwritten, or not a bundle */
    FARM_UNSUPPORTED = 4,  /* too new, too old, or for another machine */
    FARM_BAD_INPUT = 5,    /* an input's dtype, shape or size */
    FARM_RUN_FAILED = 6,   /* an input's values, such as an index that is out of range */
    FARM_NO_ROOM = 7,      /* an output's `capacity` is less than the `size` that it now shows */
    FARM_NO_MEMORY = 8,
    FARM_BAD_STATE = 9,    /* the state does not allow that, as when the context is full */
    FARM_NEEDS_RESET = 10, /* a step that failed may have overwritten the session's state */
    FARM_BUSY = 11         /* another thread is using the session */
} farm_status;

typedef struct farm_error {
    farm_status status;
    char message[1024]; /* as Python's FarmError prints: UTF-8, and perhaps several lines */
} farm_error;

typedef enum farm_dtype {
    FARM_BOOL = 1, /* a byte that is 0 or 1 */
    FARM_INT8,
    FARM_INT16,
    FARM_INT32,
    FARM_INT64,
    FARM_UINT8,
    FARM_UINT16,
    FARM_UINT32,
    FARM_UINT64,
    FARM_FLOAT16,
    FARM_BFLOAT16,
    FARM_FLOAT32,
    FARM_FLOAT64,
    FARM_COMPLEX64
} farm_dtype;

/* NumPy's name and the bytes of one element; "unknown" and 0 for any other number. */
const char *farm_dtype_name(farm_dtype dtype);
size_t farm_dtype_size(farm_dtype dtype);

/* --------------------------------------------------------------------------------------------- programs */

typedef struct farm_program farm_program;

/* Zeros, or a null pointer, give the defaults. Start from zeros, as a later release may add fields. */
typedef struct farm_options {
    int threads;   /* 0 for FARM_THREADS, or else the CPUs that the process may use */
    bool has_seed; /* with a seed, the random ops give the same sequence of runs each time */
    uint64_t seed;
} farm_options;

/* Checks the bundle, and picks the best of its targets that this CPU runs. The weights of a large bundle
 * without state are mapped from the file: to replace one that is in use, rename a new file over it. */
farm_status farm_load(const char *path, const farm_options *options, farm_program **program,
                      farm_error *error);

/* The same for a bundle's bytes. They are copied, so the caller may free them at once. */
farm_status farm_load_memory(const void *bytes, size_t size, const farm_options *options,
                             farm_program **program, farm_error *error);

/* Its runs must have ended, and its sessions must have been freed. NULL is allowed.
 * All programs share their threads, which sleep when idle and last as long as the process. */
void farm_free(farm_program *program);

/* An input or an output, as the model declares it. It lasts as long as its program. */
typedef struct farm_port {
    const char *name;
    farm_dtype dtype;
    int rank;
    int64_t shape[FARM_MAX_RANK];    /* FARM_DYNAMIC where the size varies */
    const char *dims[FARM_MAX_RANK]; /* there, its name or a formula over such names; elsewhere NULL */
} farm_port;

/* In the model's order, without any state. A port is NULL if the index is past the last. */
size_t farm_input_count(const farm_program *program);
size_t farm_output_count(const farm_program *program);
const farm_port *farm_input_port(const farm_program *program, size_t index);
const farm_port *farm_output_port(const farm_program *program, size_t index);

/* The name of the target that was picked, such as "x86-64-v3", even if its variant runs. */
const char *farm_target(const farm_program *program);

/* Whether it runs only in a session. */
bool farm_has_state(const farm_program *program);

/* ------------------------------------------------------------------------------------------------- runs */

/* Tensors are dense and row-major, and aligned for their elements. A run never changes an input. */
typedef struct farm_input {
    farm_dtype dtype;
    int rank;
    const int64_t *shape;
    const void *data;
    size_t size; /* in bytes, which must be what the shape and the dtype make */
} farm_input;

/* Start with zeros, and the run allocates `data`. Passing the output to a later run reuses that memory.
 * Or set `data` and `capacity` to memory of your own. It must overlap no input and no other output. */
typedef struct farm_output {
    farm_dtype dtype;
    int rank;
    int64_t shape[FARM_MAX_RANK];
    void *data;
    size_t size;     /* of the result, in bytes */
    size_t capacity; /* of `data`, in bytes */
    void *allocated; /* what farm_release frees */
} farm_output;

/* Takes all the inputs and gives all the outputs, in the order of their ports.
 * Several threads may run one program at once. */
farm_status farm_run(farm_program *program, const farm_input *inputs, size_t input_count,
                     farm_output *outputs, size_t output_count, farm_error *error);

/* Frees what runs allocated for these outputs, even runs that failed, and sets them to zeros. */
void farm_release(farm_output *outputs, size_t count);

/* --------------------------------------------------------------------------------------------- sessions */

/* A program's state between runs. It starts as zeros, and an axis that grows starts empty.
 * Sessions may run at once, but one thread uses each at a time. */
typedef struct farm_session farm_session;

farm_status farm_session_new(farm_program *program, farm_session **session, farm_error *error);
void farm_session_free(farm_session *session);

/* One step, as farm_run. A step that fails leaves the session as it was, or else the next asks for a reset.
 */
farm_status farm_session_run(farm_session *session, const farm_input *inputs, size_t input_count,
                             farm_output *outputs, size_t output_count, farm_error *error);

/* The rows in the caches that grow: for a language model, the tokens so far. */
int64_t farm_session_length(const farm_session *session);

/* Cuts those caches back to their first `length` rows. */
farm_status farm_session_truncate(farm_session *session, int64_t length, farm_error *error);

/* Starts again, as a new session would. */
farm_status farm_session_reset(farm_session *session, farm_error *error);

/* Makes an independent session in the same state. */
farm_status farm_session_copy(farm_session *session, farm_session **copy, farm_error *error);

#ifdef __cplusplus
}
#endif

#endif
