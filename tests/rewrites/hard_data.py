"""One set of rows on which careless arithmetic goes wrong."""

import torch

INF, NAN = float("inf"), float("nan")


def hard_rows(length, dtype):
    """Rows by name. Their number is a multiple of four, so that they also make groups and planes."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)

    def noise():
        return torch.randn(length, generator=generator, dtype=torch.float64)

    def constant(value):
        return torch.full((length,), value, dtype=torch.float64)

    def with_value(row, place, value):
        row[place] = value
        return row

    head, tail = slice(length * 2 // 3), slice(length // 3, None)
    huge = min(1e36, info.max / 3)
    constants = (0.0, 0.1, 12345.678, -54321.987, 1e9 / 7, 1e20, -1e36, info.min, info.max, info.tiny, INF, -INF)
    rows = {f"constant {value:.8g}, number {n}": constant(_within(value, info)) for n, value in enumerate(constants)}
    rows |= {
        "ordinary": noise(),
        "mean of 100": noise() + 100,
        "mean of -10,000": noise() - 1e4,
        "huge mean": (noise() + 1000) * min(1e15, info.max / 2000),
        "constant but for one": with_value(constant(12345.678), 1, 12400.0),
        "first is an outlier": with_value(noise(), 0, 3e4),
        "rising": torch.linspace(-120, 120, length, dtype=torch.float64),
        "where exp overflows": torch.linspace(-90, -86, length, dtype=torch.float64),
        "padded with zeros": with_value(noise() + 1000, tail, 0.0),
        "padded with -10,000": with_value(noise(), tail, -1e4),
        "padded with a huge value": with_value(noise(), tail, -huge),
        "padded with the least value": with_value(noise(), tail, info.min),
        "starts with the least value": with_value(noise(), head, info.min),
        "ends masked": with_value(noise(), tail, -INF),
        "starts masked": with_value(noise(), head, -INF),
        "masked but for the last": with_value(noise(), slice(-1), -INF),
        "first is inf": with_value(noise(), 0, INF),
        "last is inf": with_value(noise(), -1, INF),
        "both infinities": with_value(with_value(noise(), 2, INF), -3, -INF),
        "first is NaN": with_value(noise(), 0, NAN),
        "last is NaN": with_value(noise(), -1, NAN),
        "one greatest value": with_value(noise(), length // 2, info.max),
        "both extremes": with_value(with_value(noise(), 1, info.max), -1, info.min),
        "near the greatest value": info.max * (1 - noise().abs() / 10),
        "huge": noise() * huge / 8,
        "tiny": noise() * info.tiny * 64,
        "subnormal": noise() * info.tiny / 8,
        "every size": torch.logspace(-37, 38, length, dtype=torch.float64).clamp(max=info.max) * noise().sign(),
    }
    return {name: row.to(dtype) for name, row in rows.items()}


def _within(value, info):
    """A finite value that the type cannot hold gives way to a large one that it can."""
    return value if abs(value) <= info.max or abs(value) == INF else info.max * value / abs(value) / 3
