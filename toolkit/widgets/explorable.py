"""What the front end can ask of a result."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from toolkit.errors import ToolkitError

View = Mapping[str, Any]


class Explorable(Protocol):
    """A question is a path such as "stage/3/ptx", and its answer is JSON. `view` is where the reader has got to."""

    kind: str
    result: Any

    def title(self) -> str: ...

    def summary_html(self) -> str:
        """For a reader whose page runs no scripts."""

    def place_of(self, kernel: int | str | None) -> int:
        """The kernel of this name or place; by default, the one that matters most."""

    def kernel_at(self, place: int) -> Any: ...

    def answer(self, question: str) -> Any: ...

    def opening(self, view: View) -> Iterable[str]:
        """The questions that the first screen asks."""

    def everything(self, sass: bool) -> Iterable[str]:
        """The questions that a page with no Python behind it can ask."""

    def act(self, action: str, view: View, value: Any) -> View:
        """Change the result, and return where the reader should now be."""


def answers(subject: Explorable, questions: Iterable[str]) -> dict[str, Any]:
    """A question that fails has its reason as the answer, so that the rest of the explorer works."""
    found = {}
    for question in questions:
        try:
            found[question] = subject.answer(question)
        except ToolkitError as error:
            found[question] = {"error": str(error)}
    return found


def find_kernel(names: list[str], kernel: int | str) -> int:
    """A place, a name, or a part of just one name."""
    if type(kernel) is int and -len(names) <= kernel < len(names):
        return kernel % len(names)
    partly = [place for place, name in enumerate(names) if isinstance(kernel, str) and kernel in name]
    if kernel in names or len(partly) == 1:
        return names.index(str(kernel)) if kernel in names else partly[0]
    raise ToolkitError(f"{len(partly)} of the {len(names)} kernels match {kernel!r:.60}. Give a place or a full name.")
