"""How `tk.environment()` shows itself."""

from toolkit.records.machine import Environment
from toolkit.views import layout


@layout.register
def _environment(found: Environment) -> layout.Layout:
    versions = ", ".join(f"{name} {version or '(absent)'}" for name, version in found.versions.items())
    rows = [(ability.name, ability.works, "; ".join(ability.missing)) for ability in found.abilities]
    devices = layout.paragraph(f"GPUs: {', '.join(found.devices) or 'none'}")
    return versions, [devices, layout.table(("ability", "works", "missing"), rows)]
