"""The kernels that run several calls' command lists together, so that a weight is read once for all of them.

A turn has two parts. First each call runs by itself, up to its next shareable command. Then those whose commands are
alike have their frames linked, and one pass of the kernel serves them all.
"""

from collections.abc import Iterator

from tensorops.ops.backends.cpu.codegen.builder import Function, Register, Variable
from tensorops.ops.backends.cpu.parallel import work_stealing
from tensorops.ops.backends.cpu.parallel.work_stealing import CALL_WORDS, Header, Words, is_cancelled

_CALL, _NEXT, _STOP, _PENDING, _FRAME = range(0, 40, 8)
"""A call's record: the frame that `run_commands` takes, where its commands go on and where they stop, the shareable
command that it waits at or 0, and room for that one's frame."""


def run_together(f: Function) -> None:
    """The tasks are the calls. The frame begins as that of `run_commands`, and then has `advance` and its frame."""
    address, threads, *_, advance = f.words(CALL_WORDS + 1)
    own, (_, records, pitch) = f.rest_of_frame(), f.words(3)
    shared, yes = Words(address), f.constant(1, "i1")

    def pending(first: Register) -> Iterator[tuple[Register, Header]]:
        for record in f.range(first, records + f.stop * pitch, pitch):
            with f.when((command := f.load(record + _PENDING)).ne(0)):
                yield record, Header.at(command)

    for leave in f.forever():
        work_stealing.lead(shared, advance, own, f.stop, f.constant(1), threads.min(f.stop), yes)
        is_over = Variable(yes)
        for record, command in pending(records):
            last, traffic, is_over.value = Variable(record), Variable(command.traffic), ~yes
            for other, its_command in pending(record + pitch):
                keys = [f.pointer(each + _FRAME + 8) for each in (record, other)]
                is_alike = command.kernel.eq(its_command.kernel) & command.tasks.eq(its_command.tasks)
                with f.when(is_alike & f.call("memcmp", [*keys, 8 * command.key_length], "i32").eq(0)):
                    f.store(last.value + _FRAME, other + _FRAME)
                    f.store(other + _PENDING, f.constant(0))
                    last.value, traffic.value = other, traffic.value + its_command.traffic
            work_stealing.run_pass(shared, command.kernel, record + _FRAME, command.tasks, traffic.value, threads, yes)
        leave(is_over.value)


def advance(f: Function) -> None:
    """A task is a call. One that has been cancelled leaves here, before anything reads what it did not write."""
    run_commands, records, pitch = f.words(3)
    for record in f.range(records + f.start * pitch, records + f.stop * pitch, pitch):
        call, start, stop = (f.load(record + field) for field in (_CALL, _NEXT, _STOP))
        end = Variable(start)
        for leave in f.forever():
            leave(end.value >= stop)
            leave((command := Header.at(end.value)).key_length.ne(0))
            end.value = command.end
        f.call_kernel(run_commands, call, start, end.value, f.scratch)
        goes_on = (end.value < stop) & ~is_cancelled(call, f.scratch)
        f.store(record + _PENDING, goes_on.select(end.value, 0))
        f.store(record + _NEXT, stop)
        with f.when(goes_on):
            (command := Header.at(end.value)).relocate(call, record + _FRAME)
            f.store(record + _NEXT, command.end)
