"""Whose lowering an op has."""

import torch

import toolkit as tk


def unchanged(x):
    return x


def test_a_registered_lowering_goes_by_the_users_function():
    with tk.register(torch.ops.aten.tanh, unchanged):
        c = tk.inspect(lambda x: x.tanh().sin(), torch.empty(8, device="meta"), target="h100")
    by = c.graphs[0].ops.set_index("op").by
    assert by["aten.tanh.default"] == "unchanged (test_authors.py, line 8)" and by["aten.sin.default"] == "Inductor"
