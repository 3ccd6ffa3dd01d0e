"""The file format: `{"format": "toolkit", "kind": ..., "version": ..., "data": ..., "key_order": ...}`, as JSON."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from toolkit.errors import FileError
from toolkit.records import codec

Keys = tuple[str, ...]

# The order in which the toolkit writes the keys that it chooses itself. Any other key stands at the "*".
_USUAL = (
    *("eager", "cpu", "gpu"),
    *("toolkit", "Python", "torch", "Triton"),
    *("ttir", "ttgir", "llir", "ptx", "amdgcn", "sass"),
    *("backward", "dynamic"),
    *("XBLOCK", "YBLOCK", "ZBLOCK", "R0_BLOCK", "R1_BLOCK", "x", "y", "z", "r0_", "r1_"),
    *("eager_us", "default_us", "max_autotune_us", "toolkit_us", "liger_us", "floor_us"),
    *("toolkit_over_default_x", "toolkit_over_best_x", "max_autotune_s", "toolkit_s", "default_error", "toolkit_error"),
    "*",
    *("num_warps", "num_stages", "num_ctas", "maxnreg"),
)
_LOOPED = ("XBLOCK", "num_warps", "num_stages", "R0_BLOCK", "R0_UNROLL")  # that rewrite appends its settings

MAX_FILE_BYTES = 512 << 20

_KINDS: dict[str, tuple[type, int]] = {}


def of(record: Any) -> list[Keys]:
    """The keys of each dict in a record, with no list repeated."""

    def walk(value: Any) -> Iterator[Keys]:
        if is_dataclass(value):
            value = [getattr(value, field.name) for field in fields(value)]
        elif isinstance(value, dict):
            yield tuple(value)
            value = list(value.values())
        for item in value if isinstance(value, (tuple, list)) else ():
            yield from walk(item)

    return [keys for keys in dict.fromkeys(walk(record)) if len(keys) > 1]


def restorer(saved: Sequence[Keys], as_written: bool) -> Callable[[Keys], Keys]:
    """A function from a dict's keys, as a file lists them, to the order that they were saved in.

    An older file has no `saved` orders. Unless it is still `as_written`, its keys get the usual order.
    """
    exact, by_members = set(saved), {frozenset(keys): keys for keys in (_LOOPED, *reversed(saved))}

    @cache
    def restore(keys: Keys) -> Keys:
        if keys in exact or (as_written and not saved and not set(keys) <= set(_USUAL)):
            return keys
        return by_members.get(frozenset(keys)) or tuple(sorted(keys, key=_usual_place))

    return restore


def _usual_place(key: str) -> tuple[int, str, str]:
    """Numbers count by value, so that the label "512" comes before "4096"."""
    return _USUAL.index(key if key in _USUAL else "*"), re.sub(r"\d+", lambda digits: digits[0].zfill(20), key), key


def declare(record_type: type, kind: str, version: int) -> None:
    """Make `record_type` the content of files of this kind."""
    _KINDS[kind] = record_type, version


def write(record: Any, path: str | os.PathLike[str]) -> Path:
    """Save a record."""
    kind = next((kind for kind, (record_type, _) in _KINDS.items() if isinstance(record, record_type)), None)
    if kind is None:
        raise FileError(f"A {type(record).__name__} is part of a larger result. Save the result that holds it.")
    document = {"format": "toolkit", "kind": kind, "version": _KINDS[kind][1], "data": codec.encode(record)}
    document["key_order"] = of(record)
    content = json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"
    if len(content) > MAX_FILE_BYTES:
        raise FileError(f"This {kind} needs more than the {MAX_FILE_BYTES >> 20} MB that a file may hold. Save less.")
    return write_text(path, content)


def write_text(path: str | os.PathLike[str], content: str) -> Path:
    """A file that is already there is replaced only once the new one is whole."""
    target = Path(path).expanduser().resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        try:
            draft.write_text(content, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}. Name a file in a folder that you can write.") from None
    return Path(path)


def read(path: str | os.PathLike[str]) -> Any:
    """The record in a file, whichever kind it is."""
    document = _parse(path)
    if not isinstance(document, dict) or document.get("format") != "toolkit":
        raise FileError(f"{path} is JSON, but not a toolkit file. Load a file that a result's .save() wrote.")
    kind, version = document.get("kind"), document.get("version")
    if not isinstance(kind, str) or type(version) is not int or version < 1:
        raise FileError(f"{path} is damaged: it has no valid kind and version. Save the result again.")
    if kind not in _KINDS:
        raise FileError(f"{path} holds a {kind!r:.40}, which this toolkit does not know. Upgrade the toolkit.")
    record_type, newest = _KINDS[kind]
    if version > newest:
        raise FileError(
            f"{path} is a {kind} of format version {version}, and this toolkit reads up to {newest}. "
            "Upgrade the toolkit."
        )
    try:
        saved = codec.decode(tuple[Keys, ...], document.get("key_order", []), "key_order")
        as_written = list(document) == ["format", "kind", "version", "data"]
        record = codec.decode(record_type, document.get("data"), order=restorer(saved, as_written))
    except (codec.Mismatch, RecursionError) as error:
        raise FileError(f"{path} is damaged: {error}. Save the result again.") from None
    # Its times were not taken by this process.
    return replace(record, basis="recorded") if getattr(record, "basis", None) == "measured" else record


def _parse(path: str | os.PathLike[str]) -> Any:
    if not isinstance(path, (str, os.PathLike)):
        raise FileError(f"Cannot load a {type(path).__name__}. Pass the path of a file that .save() wrote.")
    file = Path(path).expanduser()
    try:
        if not file.is_file():
            raise FileError(f"Cannot load {path}: there is no such file. Check the path.")
        if file.stat().st_size > MAX_FILE_BYTES:
            raise FileError(f"{path} is larger than the {MAX_FILE_BYTES >> 20} MB that a toolkit file may be.")
        return json.loads(file.read_bytes())  # from bytes, json honours a byte-order mark and UTF-16
    except OSError as error:
        raise FileError(f"Cannot load {path}: {error.strerror}. Check its permissions.") from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path} is damaged or not a toolkit file ({error!s:.80}). Save the result again.") from None
