"""Hand-written kernels and plans, so that the runtime is tested apart from the compiler."""

from functools import cache

from farm.compiler.codegen.llvm import emit_object
from farm.compiler.cpu.runner import build_runner
from farm.ir import DType
from farm.runtime.bundle import Bundle
from farm.runtime.code import Code
from farm.runtime.plan import Buffer, Launch, Plan, Result, Routine, Signature, Space, StoredWeight, Tensor
from farm.runtime.targets import target_named

HOST = target_named("host")

# Runs a body for each %i below dims[0], on the buffers %a, %b and %c. %mine is the thread's word of scratch.
LOOP = """
define internal i32 @task(ptr %data, i64 %i, i64 %thread) {
  %all = load {ptr, ptr, ptr}, ptr %data
  %buffers.at = extractvalue {ptr, ptr, ptr} %all, 0
  %dims = extractvalue {ptr, ptr, ptr} %all, 1
  %scratch = extractvalue {ptr, ptr, ptr} %all, 2
  %a = load ptr, ptr %buffers.at
  %b.at = getelementptr ptr, ptr %buffers.at, i64 1
  %b = load ptr, ptr %b.at
  %c.at = getelementptr ptr, ptr %buffers.at, i64 2
  %c = load ptr, ptr %c.at
  %mine = getelementptr i64, ptr %scratch, i64 %thread
  %ai = getelementptr i64, ptr %a, i64 %i
  %bi = getelementptr i64, ptr %b, i64 %i
  %ci = getelementptr i64, ptr %c, i64 %i
  %d.at = getelementptr i64, ptr %dims, i64 1
  BODY
}
define i32 @farm_kernel(ptr %buffers, ptr %dims, ptr %context) {
  %fields = load {ptr, i64, ptr, i64}, ptr %context
  %parallel = extractvalue {ptr, i64, ptr, i64} %fields, 0
  %threads = extractvalue {ptr, i64, ptr, i64} %fields, 1
  %scratch = extractvalue {ptr, i64, ptr, i64} %fields, 2
  %size = extractvalue {ptr, i64, ptr, i64} %fields, 3
  %needed = mul i64 %threads, 8
  %fits = icmp ule i64 %needed, %size
  br i1 %fits, label %run, label %ask
ask:
  %needed.at = getelementptr i64, ptr %context, i64 4
  store i64 %needed, ptr %needed.at
  ret i32 2
run:
  %data = alloca [3 x ptr]
  %second = getelementptr ptr, ptr %data, i64 1
  %third = getelementptr ptr, ptr %data, i64 2
  store ptr %buffers, ptr %data
  store ptr %dims, ptr %second
  store ptr %scratch, ptr %third
  %count = load i64, ptr %dims
  %status = call i32 %parallel(ptr %context, ptr @task, ptr %data, i64 %count)
  ret i32 %status
}
"""

BODIES = {
    # c = a + b, by way of the thread's scratch
    "add": """%x = load i64, ptr %ai
        store volatile i64 %x, ptr %mine
        %y = load i64, ptr %bi
        %kept = load volatile i64, ptr %mine
        %z = add i64 %kept, %y
        store i64 %z, ptr %ci
        ret i32 0""",
    # c = a[b], where a has dims[1] elements
    "gather": """%index = load i64, ptr %bi
        %limit = load i64, ptr %d.at
        %valid = icmp ult i64 %index, %limit
        br i1 %valid, label %take, label %fail
        fail:
        ret i32 1
        take:
        %at = getelementptr i64, ptr %a, i64 %index
        %x = load i64, ptr %at
        store i64 %x, ptr %ci
        ret i32 0""",
    # c = dims[1]
    "fill": """%x = load i64, ptr %d.at
        store i64 %x, ptr %ci
        ret i32 0""",
    # c = the thread's number, once dims[1] tasks have begun, counting in a[0]
    "meet": """%party = load i64, ptr %d.at
        atomicrmw add ptr %a, i64 1 seq_cst
        br label %wait
        wait:
        %here = load atomic i64, ptr %a seq_cst, align 8
        %met = icmp sge i64 %here, %party
        br i1 %met, label %done, label %wait
        done:
        store i64 %thread, ptr %ci
        ret i32 0""",
}


@cache
def code(target=HOST):
    kernels = {name: emit_object(LOOP.replace("BODY", body), target) for name, body in BODIES.items()}
    return Code(build_runner(target), kernels)


def buffer(text):
    """i0 is the first input; likewise o, w and a."""
    (space,) = (space for space in Space if space.startswith(text[0]))
    return Buffer(space, int(text[1:]))


def launch(kernel, buffers, *dims, nodes=()):
    *inputs, output = map(buffer, buffers.split())
    return Launch(kernel, tuple(inputs), (output,), dims, nodes)


def tensor(*shape):
    return Tensor(DType.INT64, shape)


def bundle(launches, inputs, outputs, *, symbols=None, weights=(), arena=(), target=HOST):
    """Inputs and outputs are shapes by name. An output with an input's name is written over it."""
    symbols = symbols or {}
    places = {name: f"o{n}" for n, name in enumerate(outputs)} | {x: f"i{n}" for n, x in enumerate(inputs)}
    plan = Plan(
        version=1,
        symbols=tuple(symbols.values()),
        inputs=tuple(tensor(*shape) for shape in inputs.values()),
        outputs=tuple(Result(tensor(*shape), buffer(places[name])) for name, shape in outputs.items()),
        weights=tuple(StoredWeight(tensor(*w.shape), buffer(f"w{n}")) for n, w in enumerate(weights)),
        init=Routine(),
        main=Routine(tuple(launches), tuple(arena)),
    )
    signature = Signature(tuple(symbols), tuple(inputs), tuple(outputs))
    return Bundle(signature, plan, weights, {target.name: code(target)})


def weighted_sum(limits=(0, None)):
    """z = 3x + 2y, through two slots of the arena."""
    launches = [launch("add", names, "s0") for names in ("i0 i1 a0", "a0 i0 a1", "a0 a1 o0")]
    return bundle(
        launches, {"x": ["s0"], "y": ["s0"]}, {"z": ["s0"]}, symbols={"n": limits}, arena=["8*s0", "8*s0"]
    )
