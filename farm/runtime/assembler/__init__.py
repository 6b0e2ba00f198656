"""Translates a plan into bytecode. That is done when a bundle is written, so loading one needs none of this.

A run checks the inputs' sizes, asks where the outputs go, makes room for any state, and follows the plan's
routine. It then hands over the outputs whose shapes depend on data. A session then commits the step.
"""

from __future__ import annotations

from functools import partial

from farm.runtime.assembler.builder import Builder, Value
from farm.runtime.assembler.outputs import fill, is_late, request_output
from farm.runtime.assembler.routine import RoutineCode
from farm.runtime.assembler.sizes import check_inputs, explain
from farm.runtime.assembler.state import StateCode
from farm.runtime.assembler.tensors import Named, Tensors
from farm.runtime.bytecode import Bytecode, Cause, Entries, Port, Register, Request
from farm.runtime.plan import Plan, Routine, Signature, Space


def assemble(
    plan: Plan, signature: Signature, abi: int, *, clock: int | None = None, for_gpu: bool = False
) -> Bytecode:
    """With a `clock`, the code keeps a `Tally` for each kernel. For a GPU, the loader follows the routine."""
    return _Assembly(plan, signature, abi, clock, for_gpu).finish()


def assemble_routine(routine: Routine, abi: int, *, outputs: int, weights: int) -> Bytecode:
    """A routine with no inputs or symbols, for a caller that starts at `main`."""
    code = Builder(abi)
    body = RoutineCode(code, routine, {}, inputs=0, outputs=outputs, weights=weights)
    body.emit()
    code.request(Request.DONE)
    return code.finish(Entries(0, 0, 0, 0, 0, 0), body.layout(0), False, (), ())


class _Assembly:
    def __init__(self, plan: Plan, signature: Signature, abi: int, clock: int | None, for_gpu: bool) -> None:
        self._signature, self._for_gpu = signature, for_gpu
        self._code = code = Builder(abi)
        self._tensors = tensors = Tensors(plan, signature)
        self._routine = RoutineCode(
            code,
            Routine() if for_gpu else plan.main,
            tensors.symbols,
            inputs=len(plan.inputs),
            outputs=len(plan.outputs),
            weights=0 if for_gpu else len(plan.weights),
            clock=clock,
        )
        self._state = StateCode(code, tensors)
        # For each of the user's tensors, its rank and then its shape.
        self._inputs, self._outputs = (
            [[code.variable(len(x.shape)), *code.variables(len(x.shape))] for x in side]
            for side in (tensors.inputs, tensors.outputs)
        )

    def finish(self) -> Bytecode:
        code, tensors, routine, starts = self._code, self._tensors, self._routine, {}
        shapes = {x.name: sizes[1:] for x, sizes in zip(tensors.inputs, self._inputs, strict=True)}
        for name, emit in (
            ("commit", self._state.commit),
            ("explain", partial(explain, code, self._signature.reasons or (), shapes)),
            ("truncate", self._state.truncate),
            ("copy", self._state.copy),
        ):
            starts[name] = code.entry()
            emit()
            code.request(Request.DONE)
        starts["run"] = code.entry()
        self._start_run()
        starts["main"] = code.entry()
        self._end_run()
        return code.finish(
            Entries(**starts),
            routine.layout(self._state.length.number),
            bool(self._signature.state),
            tuple(map(self._port, tensors.inputs, routine.inputs, self._inputs)),
            tuple(map(self._port, tensors.outputs, routine.outputs, self._outputs)),
        )

    def _port(self, tensor: Named, address: Value, sizes: list[Value]) -> Port:
        shape = tuple(map(self._tensors.text, tensor.shape))
        return Port(tensor.name, tensor.dtype, shape, address.number, sizes[0].number)

    def _start_run(self) -> None:
        code, tensors, routine, state = self._code, self._tensors, self._routine, self._state
        state.require_usable()
        check_inputs(code, tensors, [sizes[1:] for sizes in self._inputs], state.known)
        state.check()
        for output, (_, *shape) in zip(tensors.outputs, self._outputs, strict=True):
            if not is_late(output):
                request_output(code, output, shape)
            if output.buffer and output.buffer.space is Space.INPUT:
                self._write_over(routine.inputs[output.buffer.index], output, shape)
        if tensors.key:
            seed, number = code.variables(2)
            code.request(Request.SEED)
            code.set_all((seed, number), (code.fixed[Register.A], code.fixed[Register.B]))
            code.set(routine.inputs[tensors.key.position], code.fixed[Register.REGISTERS] + 8 * seed.number)
        state.prepare(routine)

    def _write_over(self, input: Value, output: Named, shape: list[Value]) -> None:
        """Kernels update this input in place. If the loader puts the output elsewhere, they get a copy."""
        code, address = self._code, self._routine.outputs[output.position]
        with code.if_less(0, code.maximum(address - input, input - address)):
            fill(code, address, input, output, shape)
            code.set(input, address)

    def _end_run(self) -> None:
        code, tensors, routine = self._code, self._tensors, self._routine
        if self._for_gpu:
            code.request(Request.RUN_PLAN)
            code.blame(Cause.DATA, "", (), self._state.detail)
        else:
            routine.emit(self._state.detail)
        for output, (rank, *shape) in zip(tensors.outputs, self._outputs, strict=True):
            if is_late(output):
                assert output.buffer
                request_output(code, output, shape)
                source = self._find_cell(output.buffer.index)
                fill(code, routine.outputs[output.position], source, output, shape)
            if output.name in tensors.ranks:
                code.set(rank, code.dim(tensors.ranks[output.name]))
        self._state.finish(self._find_cell)
        routine.memory.end_run()
        code.request(Request.DONE)

    def _find_cell(self, number: int) -> Value:
        if self._for_gpu:
            return self._code.copy(self._code.request(Request.FIND_CELL, number))
        return self._routine.memory.cells[number].address
