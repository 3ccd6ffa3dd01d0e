"""A graph's nodes: from its printed FX graph, which has the lines of Python, or from the comments on its kernels."""

import re
import textwrap
from dataclasses import replace
from pathlib import PurePath

from toolkit.records.kernel import Origin, Place

_PLACE = re.compile(r"\s*#.* File: (.+?):(\d+) in .*?, code: ?(.*)")
_NODE = re.compile(r"    (\w+)(?:: \".*?\")? = (?:torch\.ops\.([\w.]+)\((.*)|(\w+)\[\d+\])")
_IN_COMMENT = re.compile(r"(?m)^#\s+%(\w+) :.* = call_function\[target=torch\.ops\.([\w.]+)\]\((.*)")


def as_functions(printed: str) -> str:
    """FX prints a class for each graph, with its subgraphs inside. A compilation has a function for each."""
    parts = re.split(r"(?m)^ *class (\S+)\(torch\.nn\.Module\):\n", printed)[1:]
    names = ["forward", *parts[2::2]]
    pairs = zip(names, map(textwrap.dedent, parts[1::2]), strict=False)
    return "\n\n".join(body.replace("def forward(", f"def {name}(", 1).strip("\n") for name, body in pairs)


def nodes_in_graph(fx: str) -> dict[str, Origin]:
    """By name. A subgraph's nodes have its name in front."""
    nodes: dict[str, Origin] = {}
    whole: dict[str, str] = {}  # of each element of a tuple
    prefix, place = "", None
    for number, line in enumerate(fx.split("\n")):
        if found := re.match(r"def (\w+)\(", line):
            prefix, place = f"{found[1]}." if number else "", None
        elif found := _PLACE.match(line):
            place = Place(PurePath(found[1]).name, int(found[2]), found[3].strip())
        elif "# No stacktrace found" in line:
            place = None
        elif (found := _NODE.match(line)) and found[4]:
            whole[prefix + found[1]] = prefix + found[4]
        elif found:
            words = (prefix + word for word in re.findall(r"(?<![\w.])\w+\b(?! =)", found[3].partition(";")[0]))
            inputs = dict.fromkeys(name for word in words if (name := whole.get(word, word)) in nodes)
            nodes[prefix + found[1]] = Origin(prefix + found[1], found[2], None, place, tuple(inputs))
    for name in reversed(nodes):  # a node that a pass made is from the line of its neighbours, as a rule
        for source in nodes[name].inputs:
            nodes[source] = replace(nodes[source], place=nodes[source].place or nodes[name].place)
    for name, node in nodes.items():
        nodes[name] = replace(node, place=node.place or next((nodes[n].place for n in reversed(node.inputs)), None))
    return nodes


def nodes_in_comment(comment: str) -> dict[str, Origin]:
    """Those of a kernel's first launch."""
    found = _IN_COMMENT.findall(comment)
    return {name: Origin(name, op, inputs=tuple(re.findall(r"%(\w+)", rest))) for name, op, rest in found}
