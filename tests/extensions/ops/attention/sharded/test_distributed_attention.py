"""Two ranks under torchrun, on gloo over loopback, sharing a cold build cache."""

import os
import socket
import subprocess
import sys

import pytest

from tests import ROOT


@pytest.mark.slow
def test_two_ranks_build_once_train_alike_and_shard(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = {
        "KERNEL_LOADER_CACHE": str(tmp_path / "cache"),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "-m",
            "tests.extensions.ops.attention.sharded.ranks",
        ],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    assert "rank 0 passed" in result.stdout and "rank 1 passed" in result.stdout
    assert result.stderr.count("kernel-loader: compiling flash_attention_cpu") == 1
