"""Quality and codec speed against faiss: `python -m benchmarks.quality --data FOLDER`.

FOLDER holds `data/embeddings` and `data/tabular`. Codecs are fitted on train and scored on
test. Speeds are on one thread, for 128 standard normal values a row; they need no data.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from .measure import print_table
from .scores import (
    Matrix,
    decibels,
    fit_codec,
    load_embeddings,
    load_tabular,
    nearest_rows,
    neighbour_recall,
    roc_auc,
)

SCHEMES = ("global", "uniform", "quantile", "pca")
_TUNED = " with fitted ranges"


class Method(NamedTuple):
    name: str
    row_bytes: int
    encode: Callable[[Matrix], Matrix]
    decode: Callable[[Matrix], Matrix]

    def round_trip(self, rows: Matrix) -> Matrix:
        return self.decode(self.encode(rows))


def ours(train: Matrix, scheme: str, bits: int, scalars: bool = False) -> Method:
    # GiGL's scheme has no code for a missing value.
    codec = fit_codec(train, scheme, bits, scalars, "impute" if scheme == "global" else "auto")
    name = f"packmix auto ({codec.scheme})" if scheme == "auto" else f"packmix {scheme}"
    return Method(name, codec.row_bytes, codec.encode, codec.decode)


@contextmanager
def without_stderr() -> Iterator[None]:
    """faiss warns from C++, thousands of times, that PQ would like a few more training rows."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def theirs(train: Matrix, factory: str) -> Method:
    """Trains a faiss codec, with the train median for missing values, which faiss cannot hold."""
    median = np.nanmedian(train, axis=0)
    index = faiss.index_factory(train.shape[1], factory.removesuffix(_TUNED))
    if factory.endswith(_TUNED):
        index.sq.rangestat = faiss.ScalarQuantizer.RS_optim
    with without_stderr():
        index.train(np.where(np.isnan(train), median, train))

    def encode(rows: Matrix) -> Matrix:
        return index.sa_encode(np.where(np.isnan(rows), median, rows))

    return Method(f"faiss {factory}", index.sa_code_size(), encode, index.sa_decode)


def faiss_factories(width: int, bits: int, quick: bool) -> list[str]:
    """Names faiss's codecs of `bits` a value. EDEN adds 8 bytes a row, which the tables show.

    RaBitQ is left out: it estimates distances, and decodes no better at 4 bits than at 1.
    """
    parts = width * bits // 8
    factories = [f"RR{width},EDEN{bits}BIASED", *["SQ4", f"SQ4{_TUNED}"] * (bits == 4)]
    # `np` skips polysemous training, which is slow and only helps Hamming search.
    return factories if quick else [*factories, f"PQ{parts}np", f"OPQ{parts},PQ{parts}np"]


def embeddings_table(data: Path, quick: bool) -> None:
    train, test = load_embeddings(data)
    train, test = (train[::8], test[::8]) if quick else (train, test)
    neighbours = nearest_rows(test, train)
    rows = []
    for bits in (4,) if quick else (1, 2, 4):
        methods = [
            ours(train, scheme, bits) for scheme in ("auto", "global", "uniform", "quantile")
        ]
        methods += [theirs(train, name) for name in faiss_factories(train.shape[1], bits, quick)]
        for method in methods:
            db = decibels(test, method.round_trip(test))
            recall = neighbour_recall(neighbours, nearest_rows(test, method.round_trip(train)))
            rows.append([bits, method.name, method.row_bytes, f"{db:.2f}", f"{recall:.3f}"])
    print_table("Embeddings", ["bits", "codec", "bytes a row", "dB", "recall@10"], rows)


def tabular_table(data: Path, quick: bool) -> None:
    (train, train_labels), (test, test_labels) = load_tabular(data)
    if quick:
        train, train_labels = train[::16], train_labels[::16]

    def auc(round_trip: Callable[[Matrix], Matrix]) -> str:
        sets = (round_trip(train), train_labels), (round_trip(test), test_labels)
        return f"{roc_auc(*sets, seeds=1 if quick else 3):.3f}"

    rows = [[32, "float32", 4 * train.shape[1], auc(np.asarray)]]
    for bits in (4,) if quick else (4, 2):
        methods = [ours(train, scheme, bits, True) for scheme in ("auto", "global", "uniform")]
        methods += [theirs(train, name) for name in faiss_factories(train.shape[1], bits, quick)]
        rows += [[bits, each.name, each.row_bytes, auc(each.round_trip)] for each in methods]
    print_table("Tabular", ["bits", "codec", "bytes a row", "ROC AUC"], rows)


def speed_table(quick: bool) -> None:
    rows = np.random.default_rng(0).standard_normal((4096 if quick else 50_000, 128), np.float32)
    # The bare quantizer is faiss's quickest route.
    peer = faiss.ScalarQuantizer(128, faiss.ScalarQuantizer.QT_4bit)
    peer.train(rows)
    methods = [Method("faiss SQ4", peer.code_size, peer.compute_codes, peer.decode)]
    methods += [
        ours(rows, scheme, bits) for bits in ((4,) if quick else (4, 8)) for scheme in SCHEMES
    ]
    calls = [
        call
        for method in methods
        for call in (partial(method.encode, rows), partial(method.decode, method.encode(rows)))
    ]
    # Taking turns shares any change in the machine's load among all of them.
    with threadpool_limits(1):
        rounds = [[seconds(call) for call in calls] for _ in range(3 if quick else 15)]
    rates = np.reshape(
        [rows.size / statistics.median(own) for own in zip(*rounds, strict=True)], (-1, 2)
    )
    print_table(
        "Speed on one thread, in millions of values a second",
        ["codec", "bits", "encode", "decode", "encode / faiss", "decode / faiss"],
        [
            [
                method.name,
                method.row_bytes * 8 // 128,
                *(f"{rate / 1e6:.0f}" for rate in own),
                *(f"{ratio:.2f}" for ratio in own / rates[0]),
            ]
            for method, own in zip(methods, rates, strict=True)
        ],
    )


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PACKMIX_TEST_DATA"))
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    parser.add_argument("--speed-only", action="store_true", help="skip the quality tables")
    options = parser.parse_args(arguments)
    print(f"faiss {faiss.__version__}, NumPy {np.__version__}")
    speed_table(options.quick)
    if options.speed_only:
        return
    if options.data is None:
        print("\nFor the quality tables, give --data or set PACKMIX_TEST_DATA.")
        return
    # Sends k-means through BLAS, which trains PQ and OPQ over ten times faster.
    faiss.cvar.distance_compute_blas_threshold = 20
    embeddings_table(options.data, options.quick)
    tabular_table(options.data, options.quick)


if __name__ == "__main__":
    main()
