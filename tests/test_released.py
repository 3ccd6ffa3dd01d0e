"""Programs written for a release keep working, and its tunings still apply. See tests/released.py for the samples."""

import json
import shutil

import pytest
import torch

from tests import released

each_release = pytest.mark.parametrize(
    "folder", sorted((released.SAMPLES / "released").iterdir()), ids=lambda f: f.name
)
# None stands for the same "h100", but for a tuned function, which the release could not emulate.
CHANGED_DEFAULTS = {("toolkit.emulate", "target"), ("toolkit.check", "target")}


def breaks(name, before, now):
    """How a call that fitted the parameters `before` could fail, or mean something else, under `now`."""
    positional = lambda parameters: [each[0] for each in parameters if "POSITIONAL" in each[1]]
    if positional(now)[: len(positional(before))] != positional(before):
        yield f"{name} takes other positional arguments"
    by_name = {each[0]: each for each in now}
    for parameter, kind, *default in before:
        _, new_kind, *new_default = by_name.pop(parameter, (None, None))
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} has lost {parameter}"
        elif default and default != new_default and (name, parameter) not in CHANGED_DEFAULTS:
            yield f"{name} has another default for {parameter}"
    for parameter, kind, *default in by_name.values() if before else ():
        if not default and not kind.startswith("VAR"):
            yield f"{name} now needs {parameter}"


@each_release
def test_every_released_name_takes_the_same_arguments(folder):
    before, now = json.loads((folder / "api.json").read_text()), released.api()
    assert sorted(before.keys() - now.keys()) == []
    assert [each for name in before for each in breaks(name, before[name], now[name])] == []


@pytest.mark.parametrize(
    "now",
    [lambda b, a, *, c=1: 0, lambda a, b: 0, lambda a, b, *, c=2: 0, lambda a, b, *, c=1, d: 0, lambda a, b, /, c=1: 0],
)
def test_a_break_is_seen(now):
    before = released.parameters(lambda a, b, *, c=1: 0)
    assert list(breaks("f", before, released.parameters(now)))
    assert not list(breaks("f", before, released.parameters(lambda a, b, c=1, *, d=0: 0)))


@each_release
def test_kernels_have_the_keys_that_they_had_and_stored_trials_are_found(folder, tmp_path):
    recorded = json.loads((folder / "keys.json").read_text())
    if recorded["torch"] != torch.__version__:
        pytest.skip(f"the keys are of the kernels that torch {recorded['torch']} generates")
    tunings = released.tunings(shutil.copy(folder / "trials.sqlite", tmp_path))
    assert released.keys(tunings) == recorded["keys"]
    assert [name for name, tuning in tunings.items() if set(tuning.trials.from_store) != {True}] == []
