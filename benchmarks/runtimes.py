"""Ourselves and each peer, as a function from named inputs to a list of outputs.

Start-up is timed through this module, so each runtime imports only what it needs.
"""

import os


def bundle(path, threads):
    import farm

    program = farm.load(path, threads=threads)
    return lambda inputs: list(program.run(inputs).values())


def kernel_farm(path, dims, threads):
    import farm

    program = farm.compile(path, dims=dims, threads=threads)
    return lambda inputs: list(program.run(inputs).values())


def client(home, path, dims, threads):
    os.environ["FARM_HOME"] = str(home)
    return kernel_farm(path, dims, threads)


def onnx_runtime(path, dims, threads, may_saturate=True):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not may_saturate:  # without VNNI, its uint8 by int8 products are summed in pairs, in 16 bits
        options.add_session_config_entry("session.x64quantprecision", "1")
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def openvino(path, shapes, threads):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape(shapes)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # it would pick bfloat16 where the CPU has it
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


def torch_compile(folder, task, threads):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import torch
    import transformers

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model = torch.compile(getattr(transformers, task).from_pretrained(folder).eval())
    return lambda inputs: [model(**{name: torch.from_numpy(x) for name, x in inputs.items()})[0].numpy()]
