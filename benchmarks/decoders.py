"""Ourselves and each peer as a decoder: `feed(tokens, kept)` keeps so many tokens, and adds these.

It gives the logits of the last token.
"""

import ctypes

import numpy as np

CAPACITY = 2048
PAST, PRESENT = "past_key_values.", "present."
SETTINGS = {"dims": {"batch_size": 1}, "state": {f"{PAST}*": f"{PRESENT}*"}}


def _inputs(tokens, kept):
    return {"input_ids": tokens[None], "attention_mask": np.ones((1, kept + len(tokens)), np.int64)}


def kernel_farm(bundle, threads):
    import farm

    session = farm.load(bundle, threads=threads).session()

    def feed(tokens, kept):
        session.truncate(kept)
        return session.run(_inputs(tokens, kept))["logits"][0, -1]

    return feed


def onnx_runtime(path, threads):
    """Each present is bound once to its past's memory, so the cache is never copied."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding, caches = session.io_binding(), []
    for port in (x for x in session.get_inputs() if x.name.startswith(PAST)):
        cache = np.zeros((1, port.shape[1], CAPACITY, 64), np.float32)
        caches.append(onnxruntime.OrtValue.ortvalue_from_numpy(cache))
        binding.bind_ortvalue_input(port.name, caches[-1])
        binding.bind_ortvalue_output(port.name.replace(PAST, PRESENT), caches[-1])
    logits = np.empty((1, 1, session.get_outputs()[0].shape[-1]), np.float32)
    binding.bind_ortvalue_output("logits", onnxruntime.OrtValue.ortvalue_from_numpy(logits))

    def feed(tokens, kept, _alive=caches):
        inputs = _inputs(tokens, kept)
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        return logits[0, 0]

    return feed


def llama_cpp(path, cache_dtype, flash_attention, threads):
    """Through its C interface, so that none of the Python wrapper's work is timed."""
    import llama_cpp as api

    api.llama_backend_init()
    api._logger.set_verbose(False)
    model = api.llama_model_load_from_file(str(path).encode(), api.llama_model_default_params())
    options = api.llama_context_default_params()
    options.n_ctx = options.n_batch = CAPACITY
    options.n_threads = options.n_threads_batch = threads
    options.type_k = options.type_v = {"float32": api.GGML_TYPE_F32, "float16": api.GGML_TYPE_F16}[
        cache_dtype
    ]
    options.flash_attn_type = int(flash_attention)
    context = api.llama_init_from_model(model, options)
    vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def feed(tokens, kept):
        api.llama_memory_seq_rm(api.llama_get_memory(context), 0, kept, -1)
        ids = tokens.astype(np.int32)
        batch = api.llama_batch_get_one(ids.ctypes.data_as(ctypes.POINTER(ctypes.c_int32)), len(ids))
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (vocabulary,))

    return feed


def after(context, make, *arguments):
    """A side for `benchmarks.harness`, which adds its input's tokens to the `context`, again and again."""
    feed = make(*arguments)
    if len(context):
        feed(context, 0)
    return lambda tokens: feed(tokens, len(context))
