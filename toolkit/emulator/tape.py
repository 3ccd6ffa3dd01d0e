"""Walk a kernel once, and replay its operations for the other programs of the grid.

Walking costs a hundred times what NumPy does. The tape keeps only the operations that can differ between programs,
and each decision that control flow took. A program that decides otherwise is walked on from that point.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from toolkit._seam.triton.interpreter.builder import EFFECTS, OPERATION_PREFIX

MAX_BYTES = 128 << 20  # of the values that one program may keep alive for the tape


class _Slot(int):
    """Stands for the result of an earlier step."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    varying: list[int]  # the positions of the arguments that are slots, or lists with slots
    place: Any
    decided: Any  # what a decision came to; None for any other step


class Tape:
    """Stands in for the builder while the front end walks."""

    def __init__(self, builder: Any, place: Callable[[], Any]) -> None:
        self._builder, self._place = builder, place
        self._steps: list[_Step] = []
        self._results: list[Any] = []
        self._slots: dict[int, _Slot] = {}
        self._cursor = self._bytes = 0
        self._complete, self._recording = False, True
        self.replaying_at: Any = None

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._builder, name)
        if not name.startswith(OPERATION_PREFIX):
            return member
        effect = any(word in name for word in EFFECTS)

        def operation(*arguments: Any) -> Any:
            result = self._perform(member, arguments, effect)
            if isinstance(result, tuple) and id(result) in self._slots:
                return type(result)(self._perform(tuple.__getitem__, (result, i)) for i in range(len(result)))
            return result

        setattr(self, name, operation)
        return operation

    def decide(self, operation: str, *handles: Any) -> Any:
        """A value that control flow depends on."""
        return self._perform(self._builder.operations[operation], handles, decision=True)

    @property
    def catching_up(self) -> bool:
        """Whether the walk is going over steps that the replay has already done."""
        return self._cursor < len(self._results)

    def abandon(self) -> None:
        """Walk every program from now on."""
        self._recording = False
        self._steps, self._results, self._slots = [], [], {}

    def run(self, walk: Callable[[], Any]) -> None:
        """Run the builder's current program."""
        self._results, self._slots, self._cursor, self._bytes = [], {}, 0, 0
        if self._complete and self._replay():
            return
        self._steps = []
        walk()
        self._complete = self._recording

    def _replay(self) -> bool:
        results = self._results
        for function, template, varying, place, decided in self._steps:
            self.replaying_at, arguments = place, template.copy()
            for i in varying:
                item = template[i]
                arguments[i] = (
                    results[item] if type(item) is _Slot else [results[x] if type(x) is _Slot else x for x in item]
                )
            results.append(function(*arguments))
            if decided is not None and results[-1] != decided:
                break
        else:
            self.replaying_at = None
            return True
        self.replaying_at = None
        return False

    def _perform(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], effect: bool = False, decision: bool = False
    ) -> Any:
        if not self._recording:
            return function(*arguments)
        template, varying = list(arguments), []
        for i, item in enumerate(arguments):
            if id(item) in self._slots:
                template[i] = self._slots[id(item)]
            elif type(item) is list and any(id(x) in self._slots for x in item):
                template[i] = [self._slots.get(id(x), x) for x in item]
            else:
                continue
            varying.append(i)
        if not (varying or effect):
            return function(*arguments)
        if not self.catching_up:
            self._results.append(function(*arguments))
        result = self._results[self._cursor]
        if result is not None and not decision:
            self._slots[id(result)] = _Slot(self._cursor)
        self._steps.append(_Step(function, template, varying, self._place(), result if decision else None))
        self._cursor += 1
        self._bytes += 500 + getattr(getattr(result, "data", None), "nbytes", 0)
        if self._bytes > MAX_BYTES and not self.catching_up:
            self.abandon()
        return result
