/* Runs a bundle of fixed shapes on raw inputs, and writes the outputs' bytes to stdout in order.
 *
 *     FARM=$(python -c 'import farm; print(farm.get_include())')
 *     cc -O2 -I "$FARM" examples/c/run.c "$FARM/farm.c" -lm -pthread -o run
 *     ./run model.farm first.raw second.raw > outputs.raw
 *
 * A raw file is a tensor's elements and nothing else, as NumPy's `tofile` writes them.
 */
#include <stdio.h>
#include <stdlib.h>

#include "farm.h"

/* Gives the file's contents as an input for this port, or false after saying why not. */
static bool read_input(const char *path, const farm_port *port, farm_input *input) {
    size_t expected = farm_dtype_size(port->dtype);
    for (int axis = 0; axis < port->rank; axis++) {
        if (port->shape[axis] == FARM_DYNAMIC) {
            fprintf(stderr,
                    "error: input \"%s\": %s has no fixed size\n  hint: build the bundle with --dim\n",
                    port->name, port->dims[axis]);
            return false;
        }
        expected *= (size_t)port->shape[axis];
    }
    FILE *file = fopen(path, "rb");
    void *data = malloc(expected + 1);
    input->dtype = port->dtype;
    input->rank = port->rank;
    input->shape = port->shape;
    input->data = data;
    input->size = file && data ? fread(data, 1, expected + 1, file) : 0;
    bool is_read = file && data && !ferror(file);
    if (!is_read)
        perror(path);
    else if (input->size != expected)
        fprintf(stderr, "error: %s: input \"%s\" takes %zu bytes of %s, but the file has %s\n", path,
                port->name, expected, farm_dtype_name(port->dtype),
                input->size < expected ? "fewer" : "more");
    if (file) fclose(file);
    return is_read && input->size == expected;
}

/* A session runs any program, with state or without. */
static bool run(farm_program *program, const farm_input *inputs, farm_output *outputs) {
    size_t count = farm_output_count(program);
    farm_session *session;
    farm_error error;
    bool is_done = !farm_session_new(program, &session, &error) &&
                   !farm_session_run(session, inputs, farm_input_count(program), outputs, count, &error);
    farm_session_free(session);
    if (!is_done) {
        fprintf(stderr, "error: %s\n", error.message);
        return false;
    }
    for (size_t n = 0; n < count; n++) fwrite(outputs[n].data, 1, outputs[n].size, stdout);
    if (!fflush(stdout) && !ferror(stdout)) return true;
    perror("stdout");
    return false;
}

int main(int argc, char **argv) {
    farm_program *program;
    farm_error error;
    if (argc < 2) {
        fprintf(stderr, "usage: %s BUNDLE INPUT.raw...\n", argv[0]);
        return 2;
    }
    if (farm_load(argv[1], NULL, &program, &error)) {
        fprintf(stderr, "error: %s\n", error.message);
        return 1;
    }
    size_t count = farm_input_count(program);
    if ((size_t)argc - 2 != count) {
        fprintf(stderr, "error: %s: give one file for each input, in this order:", argv[1]);
        for (size_t n = 0; n < count; n++) fprintf(stderr, " \"%s\"", farm_input_port(program, n)->name);
        fprintf(stderr, "\n");
        farm_free(program);
        return 2;
    }

    farm_input *inputs = (farm_input *)calloc(count + 1, sizeof *inputs);
    farm_output *outputs = (farm_output *)calloc(farm_output_count(program) + 1, sizeof *outputs);
    bool is_well = inputs && outputs;
    for (size_t n = 0; n < count && is_well; n++)
        is_well = read_input(argv[n + 2], farm_input_port(program, n), &inputs[n]);
    is_well = is_well && run(program, inputs, outputs);

    for (size_t n = 0; n < count && inputs; n++) free((void *)(uintptr_t)inputs[n].data);
    farm_release(outputs, farm_output_count(program));
    free(inputs);
    free(outputs);
    farm_free(program);
    return is_well ? 0 : 1;
}
