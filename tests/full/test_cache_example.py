"""The examples cache a model's states on two ranks, are killed, resume, and train on the cache."""

import os
import re
import subprocess
import sys

import numpy as np
import psutil

import packmix
from tests.full.servers import HOST, free_port
from tests.helpers import ROOT

TEXTS = 400
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
# In a process of its own, since the model imports Triton, which crashes one that has TensorFlow.
TRUE_STATES = """
import sys, numpy as np
from examples.cache_states import help_paragraphs, load_model
run, texts = load_model(), help_paragraphs()
for text in sys.argv[2:]:
    columns, _ = run([texts[int(text)]])
    np.savez(f"{sys.argv[1]}/{text}.npz", **{n: each[0, 1:].float() for n, each in columns.items()})
"""


def launch(output):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += [f"--master-addr={HOST}", f"--master-port={free_port()}"]
    command += [ROOT / "examples/cache_states.py", output, f"--texts={TEXTS}"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT)


def test_a_killed_run_resumes_and_its_cache_trains_an_autoencoder(tmp_path):
    with launch(tmp_path) as first:
        assert any("committed" in line for line in first.stdout)
        for process in [launcher := psutil.Process(first.pid), *launcher.children(recursive=True)]:
            process.kill()
    assert not (tmp_path / "metadata.json").exists()
    with launch(tmp_path) as second:
        starts = re.findall(r"starts at (\d+)", second.stdout.read())
    assert second.returncode == 0
    assert (len(starts), max(starts)) == (2, "128")

    ds = packmix.open(tmp_path)
    train, valid = (next(ds.batches(split, ds.num_rows(split))) for split in ("train", "valid"))
    assert sorted([*set(train["text"]), *set(valid["text"])]) == list(range(TEXTS))
    assert len({*zip(train["text"], train["_position"], strict=True)}) == len(train["text"])
    # Texts from both sides of the kill.
    texts = np.unique(train["text"])[[0, 1, -2, -1]]
    subprocess.run(
        [sys.executable, "-c", TRUE_STATES, tmp_path, *map(str, texts)],
        cwd=ROOT,
        env=ENVIRONMENT,
        check=True,
    )
    for text in texts:
        own = np.flatnonzero(train["text"] == text)
        own = own[train["_position"][own].argsort()]
        with np.load(tmp_path / f"{text}.npz") as expected:
            tokens, hidden = expected["tokens"], expected["hidden"]
        assert train["tokens"][own].tolist() == tokens.tolist()
        assert np.square(train["hidden"][own] - hidden).mean() < hidden.var(axis=0).mean() / 30

    command = [sys.executable, ROOT / "examples/train_autoencoder.py", tmp_path]
    printed = subprocess.check_output(command, text=True, env=ENVIRONMENT)
    assert float(printed.split()[-1]) < 0.5
