/* libFuzzer's entry: loads any bytes as a bundle, with their checksum made valid. It runs none of their code.
 */
#include "farm.c"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static size_t read_port(const farm_port *declared) {
    size_t total = strlen(declared->name) + strlen(farm_dtype_name(declared->dtype));
    for (int axis = 0; axis < declared->rank; axis++)
        total += declared->dims[axis] ? strlen(declared->dims[axis]) : 0;
    return total;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static volatile size_t letters;
    unsigned char *file = memcpy(malloc(size + !size), data, size);
    if (size >= PREFIX_SIZE) {
        uint64_t checksum = checksum_of(bytes_at(file, size));
        memcpy(file + PREFIX_CHECKSUM, &checksum, sizeof checksum);
    }
    farm_options options = {.threads = 1};
    farm_program *program;
    farm_error error;
    farm_status status = farm_load_memory(file, size, &options, &program, &error);
    free(file);
    if (!status != !error.message[0] || !status != !!program) abort();
    if (status) return 0;

    /* All that a run would do with the directory: reach each port's registers, and word each fault. */
    farm_session *session;
    if (farm_session_new(program, &session, NULL)) abort();
    int64_t *registers = session->state->registers;
    for (size_t n = 0; n < program->input_count + program->output_count; n++) {
        const port *each =
            n < program->input_count ? program->inputs + n : program->outputs + (n - program->input_count);
        letters += read_port(&each->declared) + strlen(farm_target(program));
        registers[each->address] = registers[each->sizes + (size_t)each->declared.rank] = 0;
    }
    for (int64_t counter = 0; counter < 4096; counter += 1 + counter / 2) {
        reader faults = program->faults;
        bytes hint = bytes_at(NULL, 0);
        registers[R_COUNTER] = counter;
        take_fault(&faults, program, registers, STATUS_BAD_INDEX, cleared(&error, NULL), &hint);
        say_text(&error, hint);
    }
    letters += (size_t)farm_session_length(session);
    farm_session_free(session);
    farm_free(program);
    return 0;
}
