"""The examples' command line and figure files."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

from jaxmal.plot import COLOURS

_chosen = argparse.Namespace()
plt.rc("axes", prop_cycle=plt.cycler(color=COLOURS))


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("figures"), help="the folder for figures")
    parser.add_argument("--quick", action="store_true", help="run at a small size")
    return parser.parse_args(namespace=_chosen)


def panels(columns, rows=1, width=4.6, height=3.9):
    return plt.subplots(rows, columns, figsize=(width * columns, height * rows), layout="constrained", squeeze=False)[
        1
    ].ravel()


def save(name):
    _chosen.out.mkdir(parents=True, exist_ok=True)
    plt.savefig(_chosen.out / f"{name}.png", dpi=30 if _chosen.quick else 150, bbox_inches="tight")
    plt.close()
