"""The one description of a library, shared by ahead-of-time and just-in-time builds."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from kernel_loader.op_builder import isa
from kernel_loader.op_builder.sources import Interface, Sources, scan
from kernel_loader.op_builder.target import Target, host

FORMAT = 1  # of stored builds; raise it when their layout or the way they are compiled changes
PREBUILT = "_prebuilt"


class Cuda(NamedTuple):
    """Outside the key: a library built on a node with no GPU serves each GPU that it covers."""

    architectures: tuple[str, ...]  # such as "9.0+PTX"; none if the flags choose
    gpus: tuple[tuple[int, int], ...] = ()  # the compute capabilities that must be covered
    pinned: bool = False  # by TORCH_CUDA_ARCH_LIST, so another list will not do
    torch_release: str | None = None  # of the CUDA that torch was built with


class BuildSpec(NamedTuple):
    name: str
    sources: tuple[str, ...]
    include_dirs: tuple[str, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    isa: str | None = None  # set where each instruction set has a library of its own
    abi: tuple[str, ...] = ()  # what else the binary is tied to, such as a torch version
    cuda: Cuda | None = None
    package: str | None = None  # the one that ships the prebuilt library
    interface: Interface | None = None  # our headers, in another package's build
    target: Target | None = None  # set for a wheel that any machine of that system can install

    # Where torch and Python keep their files. `abi` stands for these in the key.
    system_include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.name} ({self.isa})" if self.isa else self.name

    @property
    def prebuilt_dir(self) -> str | None:
        file = getattr(sys.modules.get(self.package or ""), "__file__", None)
        return os.path.join(os.path.dirname(file), PREBUILT) if file else None

    @property
    def uses_cuda(self) -> bool:
        return self.cuda is not None

    @property
    def system(self) -> Target:
        return self.target or host()

    def with_defaults(self) -> "BuildSpec":
        """Add the flags that every library needs, giving way to a chosen standard or level."""

        def merged(flags: tuple[str, ...], position_independent: str) -> tuple[str, ...]:
            standards = [flag for flag in flags if flag.startswith("-std=")] or ["-std=c++17"]
            level = [] if any(flag.startswith("-O") for flag in flags) else ["-O2"]
            rest = [flag for flag in flags if flag not in standards]
            return (standards[-1], *level, position_independent, *rest)

        return self._replace(
            cxx_flags=merged(self.cxx_flags, "-fPIC"),
            nvcc_flags=merged(self.nvcc_flags, "-Xcompiler=-fPIC") if self.cuda else (),
        )

    def for_isa(self, name: str) -> "BuildSpec":
        flags = (*self.cxx_flags, f"-DKL_ISA={name}", *isa.ALL_ISAS[name].flags)
        return self._replace(isa=name, cxx_flags=flags)

    def scan(self) -> Sources:
        return scan(self.sources, self.include_dirs)

    def scan_own(self) -> Sources:
        """Without the headers of the interface."""
        return scan(self.sources, self.include_dirs, self.interface)

    def prebuilt_name(self, sources: Sources) -> str:
        """A wheel outlives our releases, whereas the cache follows each edit of our headers."""
        return self.entry_name(self.scan_own() if self.interface else sources)

    def entry_name(self, sources: Sources, extra_flags: Iterable[str] = ()) -> str:
        """Equal for two builds only if either may stand in for the other, wherever they lie."""
        flags = (self.cxx_flags, self.nvcc_flags, self.link_flags, tuple(extra_flags))
        native = any(flag.endswith("=native") for group in flags for flag in group)
        suffixes = [source.rpartition(".")[2] for source in self.sources]
        machine = (*self.system, native and isa.cpu_fingerprint())
        key = short_digest(
            FORMAT, sources.digest, suffixes, flags, self.abi, self.uses_cuda, machine
        )
        return f"{identifier(self.name)}-{self.isa or 'any'}-{key}"


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def short_digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:20]
