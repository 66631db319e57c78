"""The main job, run far from the checkout with only the base dependencies."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uv

import packmix
from packmix.pipelines.runners.worker_wheel import write_worker_wheel
from tests.helpers import ROOT

UV = uv.find_uv_bin()


def run(*command, cwd, env=None):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def shard_checksums(output):
    splits = json.loads((output / "metadata.json").read_text())["splits"]
    return {name: [shard["sha256"] for shard in split["shards"]] for name, split in splits.items()}


def wheel_files(path):
    """Returns the sources by name, and the names of the binaries."""
    with zipfile.ZipFile(path) as wheel:
        names = wheel.namelist()
        sources = {n: wheel.read(n) for n in names if not n.endswith((".so", "RECORD"))}
    return sources, [name for name in names if name.endswith(".so")]


@pytest.fixture
def checkout(tmp_path):
    """A repository of the files that git would commit, so nothing ignored can help an install."""
    copy = tmp_path / "a checkout"
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m."]):
        run(*git, *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def expected_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    run(sys.executable, ROOT / "examples/make_demo.py", folder, cwd=folder)
    packmix.build(folder / "job.yaml")
    return shard_checksums(folder / "out")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_packmix_builds_verifies_reports_and_reads(
    origin, checkout, expected_shards, tmp_path
):
    if origin == "wheel":
        # This builds the wheel from a source distribution, so it proves both.
        run(UV, "build", "--out-dir", tmp_path / "dist", cwd=checkout)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        checkout = checkout.rename(tmp_path / "repository")
        requirement = f"packmix @ git+{checkout.as_uri()}"
    lock = ROOT / "requirements/lock.txt"
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    # The install from git also stands for a machine with no compiler.
    compiler = os.environ | ({"CC": "no-such-compiler"} if origin == "git" else {})
    install = (UV, "pip", "install", "--python", "env", "-c", lock.as_uri(), requirement)
    run(*install, cwd=tmp_path, env=compiler)
    shutil.rmtree(checkout)

    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/packmix"
    run(python, ROOT / "examples/make_demo.py", "demo", cwd=tmp_path)
    kernels = "Kernels: NumPy (not compiled" if origin == "git" else "Kernels: compiled"
    assert kernels in run(command, "--version", cwd=tmp_path)
    assert kernels in run(command, "build", "demo/job.yaml", cwd=tmp_path)
    assert shard_checksums(tmp_path / "demo/out") == expected_shards
    run(python, "-m", "packmix", "verify", "demo/out", cwd=tmp_path)
    run(command, "report", "demo/out", cwd=tmp_path)
    assert "train rows back" in run(python, ROOT / "examples/read_demo.py", "demo", cwd=tmp_path)

    # Workers get the same files from this install as from the editable one, so it lacks none.
    code = "import pathlib, packmix.pipelines.runners.worker_wheel as w"
    staged = run(python, "-c", f"{code}; print(w.write_worker_wheel(pathlib.Path()))", cwd=tmp_path)
    theirs, their_kernels = wheel_files(tmp_path / staged.strip())
    assert theirs == wheel_files(write_worker_wheel(tmp_path))[0]
    assert their_kernels == ([] if origin == "git" else ["packmix/kernels/_compiled.abi3.so"])


def test_run_local_sets_itself_up_once_and_works_from_any_folder(
    checkout, expected_shards, tmp_path
):
    # What an interrupted set-up leaves behind.
    (checkout / ".venv-base/bin").mkdir(parents=True)
    (checkout / ".venv-base/bin/python").symlink_to(sys.executable)
    environment = os.environ | {"PATH": f"{Path(UV).parent}{os.pathsep}{os.environ['PATH']}"}
    script = checkout / "run_local.sh"

    assert "train rows back" in run(script, cwd=tmp_path, env=environment)
    assert shard_checksums(checkout / "out/demo/out") == expected_shards
    assert run("git", "status", "--porcelain", cwd=checkout) == ""

    set_up_at = (checkout / ".venv-base/stamp").stat().st_mtime_ns
    run(sys.executable, ROOT / "examples/make_demo.py", "mine", cwd=tmp_path)
    run(script, "mine/job.yaml", "--set", "seed=1", cwd=tmp_path, env=environment)
    shards = shard_checksums(tmp_path / "mine/out")
    assert shards["train"] != expected_shards["train"]
    assert (checkout / ".venv-base/stamp").stat().st_mtime_ns == set_up_at
    assert subprocess.run([script, "no-such-job.yaml"], capture_output=True).returncode == 2


@pytest.mark.parametrize("versions", ["lowest", "highest", "highest beside NumPy 1"])
def test_a_loader_only_install_reads_without_beam_or_protobuf(versions, checkout, tmp_path):
    run(sys.executable, ROOT / "examples/make_demo.py", "demo", cwd=tmp_path)
    packmix.build(tmp_path / "demo/job.yaml")
    run(UV, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    install = (UV, "pip", "install", "--python", tmp_path / "env")
    resolution = "lowest-direct" if versions == "lowest" else "highest"
    if "NumPy 1" in versions:
        if sys.version_info >= (3, 13):
            pytest.skip("NumPy 1 ends at Python 3.12")
        install = (*install, "numpy<2")
    run(*install, "--resolution", resolution, "-r", "requirements/loader.txt", cwd=checkout)
    run(*install, "--no-deps", ".", cwd=checkout)
    installed = run(UV, "pip", "freeze", "--python", "env", cwd=tmp_path).lower()
    assert "packmix" in installed
    assert "beam" not in installed
    assert "protobuf" not in installed

    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/packmix"
    assert "train rows back" in run(python, ROOT / "examples/read_demo.py", "demo", cwd=tmp_path)
    script = """
import packmix
from packmix import *
assert not hasattr(packmix, "build")
ds = packmix.open("demo/out", cache_dir="cache")
batch = next(ds.batches("valid_news", 2, transform=lambda batch, rng: batch))
assert (ds.table("ratios").lookup(batch["id"]) == batch["ratios"]).all()
assert ds.codec("embedding").encode(batch["embedding"]).shape == (2, 32)
with Writer({"output": "written", "key": "id", "pack": [{"columns": ["embedding"]}]}) as writer:
    writer.write(next(ds.batches("valid", 200, columns=["id", "embedding"])))
assert packmix.open("written").num_rows("train") == 200
"""
    run(python, "-c", script, cwd=tmp_path)
    for arguments in (["--help"], *([name, "demo/out"] for name in ("verify", "inspect", "pin"))):
        run(command, *arguments, cwd=tmp_path)
    for refused in (
        [command, "build", "demo/job.yaml"],
        [python, "-c", "import packmix; packmix.plan"],
    ):
        result = subprocess.run(refused, cwd=tmp_path, capture_output=True, text=True)
        assert "needs all of packmix's dependencies" in result.stderr


def test_setup_asks_no_stable_abi_of_free_threaded_python(checkout):
    code = """
import runpy, sysconfig
sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
assert not runpy.run_path("setup.py")["KERNELS"].py_limited_api
"""
    run(sys.executable, "-c", code, "dist_info", cwd=checkout)


def test_the_loaders_requirements_have_the_ranges_of_setup_py():
    lines = (ROOT / "requirements/loader.txt").read_text().splitlines()[1:]
    assert [line for line in lines if f'"{line}"' not in (ROOT / "setup.py").read_text()] == []
