"""Start jobs of several ranks on this machine, and compare them with one process."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import yaml

from groupwise.backends.common.tensor_files import read_tensors
from groupwise.runs.folder import read_log
from tests import ROOT
from tests.helpers.ports import free_port

ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def torchrun(ranks=2, hosts=1, host=0, address="127.0.0.1", port=None):
    where = f"--nnodes={hosts} --node-rank={host} --nproc-per-node={ranks} --master-addr={address}"
    port = f"--master-port={port or free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *where.split(), port]


@contextmanager
def started(command, log, **environment):
    """On leaving, nothing that it started is left."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": paths} | environment
    with open(log, "w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        yield process
    finally:
        if process.poll() is None:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
            process.wait()


def finish(command, seconds=240, **environment):
    """The exit status and the output."""
    with started(command, "log", **environment) as process:
        return process.wait(seconds), Path("log").read_text()


def recipe(name, **options):
    Path(f"{name}.yaml").write_text(yaml.safe_dump(options | {"output": name}))
    return f"{name}.yaml"


def assert_same_result(run, expected, evaluations=True):
    """The same samples, figures and weights, within float error."""

    def texts(each, log):
        return [row["completion"] for row in read_log(each, log)]

    for log in ("samples", "eval_samples") if evaluations else ("samples",):
        assert texts(run, log) == texts(expected, log)
    for key in ("reward", "kl", "loss", "grad_norm", "clipped"):
        ours, theirs = ([step.get(key) or 0 for step in each.metrics] for each in (run, expected))
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5, err_msg=key)
    (name,) = (
        file.relative_to(expected.path) for file in expected.path.glob("[am]*/*.safetensors")
    )
    ours, theirs = (read_tensors(each.path / name) for each in (run, expected))
    assert ours.keys() == theirs.keys()
    gaps = np.sort(np.concatenate([np.abs(ours[key] - theirs[key]).ravel() for key in theirs]))
    assert gaps[-10] < 1e-6, gaps[-10:]
    # Where a gradient cancels to about Adam's epsilon, the update magnifies its rounding, even
    # between two CPUs in one process. Those few weights may differ by a tenth of a step.
    assert gaps[-1] < 1e-4, gaps[-10:]
