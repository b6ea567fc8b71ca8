"""Installing each peer, and talking to the process that runs it."""

import dataclasses
import importlib.util
import json
import os
import pathlib
import shutil
import subprocess
import sys
from typing import Any

ROOT = pathlib.Path(__file__).parent.parent
HOME = ROOT / "benchmarks" / ".peers"


class UnavailableError(RuntimeError):
    """A peer could not be installed or started."""


@dataclasses.dataclass(frozen=True)
class Environment:
    name: str
    python: str
    installs: tuple[str, ...]  # the arguments of each `pip install`

    def _base_python(self) -> str:
        pyenv = pathlib.Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
        built = sorted(pyenv.glob(f"versions/{self.python}.*/bin/python"))
        found = built[-1] if built else shutil.which(f"python{self.python}")
        if not found:
            raise UnavailableError(
                f"it needs python{self.python}, on the PATH or in pyenv"
            )
        return str(found)

    def install(self) -> str:
        """Returns the environment's interpreter."""
        folder, log = HOME / self.name, HOME / f"{self.name}.log"
        python, receipt = folder / "bin" / "python", folder / "installed.txt"
        wanted = " ".join(self.installs)
        if not receipt.exists() or receipt.read_text() != wanted:
            print(f"Installing {wanted}", file=sys.stderr)
            HOME.mkdir(exist_ok=True)
            pip = str(python), "-m", "pip", "install"
            with log.open("w") as output:
                for command in (
                    [self._base_python(), "-m", "venv", "--clear", str(folder)],
                    *([*pip, *arguments.split()] for arguments in self.installs),
                ):
                    if subprocess.run(command, stdout=output, stderr=output).returncode:
                        raise UnavailableError(f"its install failed; see {log}")
            receipt.write_text(wanted)
        return str(python)


_CAFFE2 = Environment(
    "caffe2", "3.9", ("torch==1.10.2 numpy<1.24 protobuf<3.21 future six",)
)
_TORCH = Environment(
    "torch",
    "3.11",
    (
        "torch==2.13.0 fbgemm-gpu-cpu==1.8.0 numpy",
        "pyre-extensions tensordict torchmetrics==1.0.3 tqdm",
        "--no-deps torchrec==1.8.0",  # it asks for FBGEMM's build for GPUs
    ),
)
_ENVIRONMENTS = {"caffe2_steps": _CAFFE2} | dict.fromkeys(
    ("torch_steps", "fbgemm_steps", "torchrec_keys", "torch_serving"), _TORCH
)


class Worker:
    """A process of `worker.py`, for one module of `contenders/`."""

    def __init__(self, module: str) -> None:
        environment = _ENVIRONMENTS.get(module)
        if module == "torch_steps" and importlib.util.find_spec("torch"):
            environment = None  # the user's own build is the one that suits their GPU
        python = environment.install() if environment else sys.executable
        HOME.mkdir(exist_ok=True)
        self._log = HOME / f"{module}.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.worker", module],
                cwd=ROOT,
                # On a GPU, JAX has to leave memory for torch.
                env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.description = self.call("describe")

    def call(self, method: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps([method, arguments]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise UnavailableError(f"its process ended; see {self._log}")
        return json.loads(reply)

    def close(self) -> None:
        self._process.communicate()
