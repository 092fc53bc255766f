"""The frozen table: each workload's baselines, and its bill on commit e8b75a5."""

import csv
from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_name("frozen.csv")


class Frozen(NamedTuple):
    """All but the first are shares of the direct bill."""

    direct_usd: float
    two_markers: float
    optimum: float
    released: float


def read():
    with PATH.open(newline="") as file:
        _, *rows = csv.reader(file)
    return {name: Frozen(*map(float, figures)) for name, *figures in rows}


def update(rows):
    table = read() | rows
    with PATH.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["workload", *Frozen._fields])
        writer.writerows([name, *(f"{figure:.5f}" for figure in row)] for name, row in sorted(table.items()))
