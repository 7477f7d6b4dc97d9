"""The one description of a library, shared by ahead-of-time and just-in-time builds."""

import hashlib
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from kernel_loader.op_builder import isa
from kernel_loader.op_builder.sources import Sources, scan

FORMAT = 1  # of stored builds; raise it when their layout or the way they are compiled changes


class BuildSpec(NamedTuple):
    name: str
    sources: tuple[str, ...]
    include_dirs: tuple[str, ...] = ()
    cxx_flags: tuple[str, ...] = ()
    nvcc_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    isa: str | None = None  # set where each instruction set has a library of its own
    abi: tuple[str, ...] = ()  # what else the binary is tied to, such as a torch version
    prebuilt_dir: str | None = None

    # Where torch and Python keep their files. `abi` stands for these in the key.
    system_include_dirs: tuple[str, ...] = ()
    library_dirs: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.name} ({self.isa})" if self.isa else self.name

    @property
    def uses_cuda(self) -> bool:
        return any(source.endswith(".cu") for source in self.sources)

    def scan(self) -> Sources:
        return scan(self.sources, self.include_dirs)

    def entry_name(self, sources: Sources, extra_flags: Iterable[str] = ()) -> str:
        """Equal for two builds only if either may stand in for the other, wherever they lie."""
        flags = (self.cxx_flags, self.nvcc_flags, self.link_flags, tuple(extra_flags))
        native = any(flag.endswith("=native") for group in flags for flag in group)
        suffixes = [source.rpartition(".")[2] for source in self.sources]
        machine = (sys.platform, isa.architecture(), native and isa.cpu_fingerprint())
        key = short_digest(FORMAT, sources.digest, suffixes, flags, self.abi, machine)
        return f"{identifier(self.name)}-{self.isa or 'any'}-{key}"


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def short_digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:20]
