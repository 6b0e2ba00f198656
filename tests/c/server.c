/* Serves tests/c/client.py: each request on stdin is one call of farm.h. Numbers are int64s, and bytes follow
 * their count. A reply starts with the status and the message. This is valid C and C++. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "farm.h"

enum { LOAD, LOAD_MEMORY, RUN, NEW_SESSION, STEP, TRUNCATE, RESET, COPY, FORK, MOST = 4096 };

static farm_program *programs[MOST];
static farm_session *sessions[MOST];
static int64_t program_count, session_count;
static farm_output kept[MOST]; /* so that every run reuses the outputs of some earlier one */
static farm_error error;

static int64_t number(void) {
    int64_t value = -1;
    return fread(&value, sizeof value, 1, stdin) ? value : -1;
}

/* Of exactly that size, so that AddressSanitizer sees a read past the end. */
static char *bytes(size_t *size, size_t spare) {
    *size = (size_t)number();
    char *data = (char *)calloc(*size + spare + !*size, 1);
    if (fread(data, 1, *size, stdin) != *size) abort();
    return data;
}

static void send_number(int64_t value) { fwrite(&value, sizeof value, 1, stdout); }

static void send_bytes(const void *data, size_t size) {
    send_number((int64_t)size);
    if (size) fwrite(data, 1, size, stdout);
}

static void send_text(const char *text) { send_bytes(text, text ? strlen(text) : 0); }

static bool answer(farm_status status) {
    if (status != error.status) abort();
    send_number(status);
    send_text(error.message);
    return !status;
}

static void send_ports(const farm_program *program,
                       const farm_port *(*port_at)(const farm_program *, size_t)) {
    const farm_port *port;
    for (size_t n = 0; (port = port_at(program, n)); n++) {
        send_number(port->rank);
        send_text(port->name);
        send_text(farm_dtype_name(port->dtype));
        for (int axis = 0; axis < port->rank; axis++)
            send_number(port->shape[axis]), send_text(port->dims[axis]);
    }
    send_number(-1);
}

static void load(bool is_in_memory) {
    farm_options options;
    size_t size;
    options.threads = (int)number();
    options.has_seed = number();
    options.seed = (uint64_t)number();
    char *source = bytes(&size, !is_in_memory);
    farm_program **program = &programs[program_count];
    farm_status status = is_in_memory ? farm_load_memory(source, size, &options, program, &error)
                                      : farm_load(source, &options, program, &error);
    free(source);
    if (!answer(status)) return;
    send_number(program_count++);
    send_text(farm_target(*program));
    send_ports(*program, farm_input_port);
    send_ports(*program, farm_output_port);
}

typedef struct job {
    farm_program *program;
    const farm_input *inputs;
    size_t input_count, output_count;
} job;

/* Runs again, and ends the process unless the result is the same. */
static void *repeat(void *argument) {
    const job *it = (const job *)argument;
    farm_output *outputs = (farm_output *)calloc(it->output_count + 1, sizeof *outputs);
    for (int round = 0; round < 20; round++) {
        if (farm_run(it->program, it->inputs, it->input_count, outputs, it->output_count, NULL)) abort();
        for (size_t n = 0; n < it->output_count; n++)
            if (outputs[n].size != kept[n].size || memcmp(outputs[n].data, kept[n].data, kept[n].size))
                abort();
    }
    farm_release(outputs, it->output_count);
    free(outputs);
    return NULL;
}

static void run(bool is_step) {
    int64_t handle = number(), callers = number(), capacity = number();
    job it;
    size_t unused;
    it.output_count = (size_t)number();
    it.input_count = (size_t)number();
    farm_input *inputs = (farm_input *)calloc(it.input_count + 1, sizeof *inputs);
    for (size_t n = 0; n < it.input_count; n++) {
        inputs[n].dtype = (farm_dtype)number();
        inputs[n].rank = (int)number();
        inputs[n].shape = (const int64_t *)(void *)bytes(&unused, 0);
        inputs[n].data = bytes(&inputs[n].size, 0);
    }
    it.inputs = inputs;
    it.program = is_step ? NULL : programs[handle];
    void *own = capacity >= 0 ? malloc((size_t)capacity) : NULL;
    if (own) farm_release(kept, 1), kept->data = own, kept->capacity = (size_t)capacity;
    if (capacity == -2) kept->data = (void *)(uintptr_t)inputs->data, kept->capacity = inputs->size;

    if (answer(is_step
                   ? farm_session_run(sessions[handle], inputs, it.input_count, kept, it.output_count, &error)
                   : farm_run(it.program, inputs, it.input_count, kept, it.output_count, &error))) {
        pthread_t threads[16];
        for (int n = 0; n < callers; n++) pthread_create(&threads[n], NULL, repeat, &it);
        for (int n = 0; n < callers; n++) pthread_join(threads[n], NULL);
        if (own && kept->data != own) abort();
        for (size_t n = 0; n < it.output_count; n++) {
            send_text(farm_dtype_name(kept[n].dtype));
            send_bytes(kept[n].shape, (size_t)kept[n].rank * sizeof(int64_t));
            send_bytes(kept[n].data, kept[n].size);
        }
        for (size_t n = 0; n < it.input_count; n++) send_bytes(inputs[n].data, inputs[n].size);
    }
    if (error.status == FARM_NO_ROOM && kept->size <= kept->capacity) abort();
    if (capacity != -1) farm_release(kept, 1);
    free(own);
    for (size_t n = 0; n < it.input_count; n++)
        free((void *)(uintptr_t)inputs[n].shape), free((void *)(uintptr_t)inputs[n].data);
    free(inputs);
}

static void use_session(int64_t request) {
    int64_t handle = number(), length = number();
    farm_session **made = &sessions[session_count];
    if (!answer(request == NEW_SESSION ? farm_session_new(programs[handle], made, &error)
                : request == COPY      ? farm_session_copy(sessions[handle], made, &error)
                : request == RESET     ? farm_session_reset(sessions[handle], &error)
                : length == INT64_MIN  ? (error.message[0] = '\0', error.status = FARM_OK)
                                       : farm_session_truncate(sessions[handle], length, &error)))
        return;
    send_number(*made ? session_count++ : farm_session_length(sessions[handle]));
}

int main(void) {
    for (int64_t request; (request = number()) >= 0; fflush(stdout)) {
        int status;
        if (request == LOAD || request == LOAD_MEMORY)
            load(request == LOAD_MEMORY);
        else if (request == RUN || request == STEP)
            run(request == STEP);
        else if (request != FORK)
            use_session(request);
        else if (!fork()) /* the child serves the rest */
            send_number(0), send_text("");
        else
            return wait(&status), _exit(status != 0), 1;
    }
    while (session_count) farm_session_free(sessions[--session_count]);
    while (program_count) farm_free(programs[--program_count]);
    farm_release(kept, MOST);
    return 0;
}
