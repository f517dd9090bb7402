"""Buffer assignment: buffers that are not needed at the same time share a slot of memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from graphferry.runtime.schedule.sizes import Size, sample_of, structure
from graphferry.runtime.schedule.steps import Buffer, Schedule, Step, View

_MOST_SEARCHED = 64
"""Only so many of the slots freed last are searched, so that the pass stays linear."""


def assign_buffers(schedule: Schedule, apart: Collection[Buffer] = ()) -> None:
    """Give each buffer a slot. Those in `apart` have one to themselves, and no memory in it.

    A buffer of fixed size never shares with one of open size, so that its address never changes.
    """
    events = list(_events(schedule.steps))
    ends: dict[int, list[Buffer]] = defaultdict(list)
    for buffer, time in _last_uses(schedule, events).items():
        ends[time].append(buffer)
    slots: list[dict[object, int | Size]] = []
    largest: list[int] = []
    free: dict[bool, list[int]] = {False: [], True: []}

    def take(buffer: Buffer, slot: int | None = None) -> None:
        size, spare = sample_of(buffer.size), free[isinstance(buffer.size, Size)]
        if slot is None and buffer not in apart:
            # Of the smallest that fit, the one freed last, which is the likeliest to be in the cache.
            fitting = [s for s in spare[: -_MOST_SEARCHED - 1 : -1] if size <= largest[s]]
            slot = min(fitting, key=largest.__getitem__, default=None)
            if slot is not None and largest[slot] <= 16 * size + 4096:
                spare.remove(slot)
            else:
                slot = None
        if slot is None:
            slot = len(slots)
            slots.append({})
            largest.append(size)
        buffer.slot = slot
        if buffer not in apart:
            slots[slot][structure(buffer.size)] = buffer.size

    for x in schedule.inputs:
        if isinstance(x, View):
            take(x.buffer)
    for time, step in enumerate(events):
        ending = [buffer for buffer in ends.pop(time, ()) if buffer not in apart]
        for view in step.views:
            if view.buffer.slot < 0 and view.buffer.contents is None:
                old = None if view.buffer in apart else _overwritten(step, view, ending)
                take(view.buffer, None if old is None else old.slot)
                ending = [buffer for buffer in ending if buffer is not old]
        for buffer in ending:
            free[isinstance(buffer.size, Size)].append(buffer.slot)
    schedule.slots = [list(sizes.values()) for sizes in slots]


def _events(steps: Sequence[Step]) -> Iterator[Step]:
    """The steps in order. One that has blocks comes both before and after them."""
    for step in steps:
        yield step
        if step.blocks:
            for block in step.blocks:
                yield from _events(block)
            yield step


def _last_uses(schedule: Schedule, events: Sequence[Step]) -> dict[Buffer, int]:
    """When each buffer is free again. One from before a loop is needed until the loop ends."""
    closing = {step: time for time, step in enumerate(events)}
    first = {x.buffer: -1 for x in schedule.inputs if isinstance(x, View)}
    last: dict[Buffer, int] = {}
    around: list[tuple[int, int]] = []
    for time, step in enumerate(events):
        for view in step.views:
            start = first.setdefault(view.buffer, time)
            last[view.buffer] = next((end for begin, end in around if start <= begin), time)
        if step.blocks and closing[step] > time:
            around.append((time, closing[step]))
        elif step.blocks:
            around.pop()
    last |= {y.buffer: len(events) for y in schedule.outputs if isinstance(y, View)}
    return {buffer: time for buffer, time in last.items() if buffer.contents is None}


def _overwritten(step: Step, result: View, ending: Collection[Buffer]) -> Buffer | None:
    """A buffer that `step` reads for the last time, and only where it writes the same element."""
    if not step.may_overwrite:
        return None

    def form(x: View) -> object:
        strides = tuple(
            s for s, size in zip(x.strides, x.shape, strict=True) if structure(size) != 1
        )
        return structure((x.shape, strides, x.offset, x.dtype.itemsize, x.buffer.size))

    for buffer in (x.buffer for x in step.reads if x.buffer in ending):
        if all(form(x) == form(result) for x in step.reads if x.buffer is buffer):
            return buffer
    return None
