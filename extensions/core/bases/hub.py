"""The base class of extensions whose code is a repository of Hugging Face's `kernels`."""

import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from kernel_loader.extensions.core.bases.extension import _Extension
from kernel_loader.extensions.core.machine import Machine
from kernel_loader.extensions.core.refusal import Refusal, RefusalError, refusal_from
from kernel_loader.extensions.core.requirements import Package

_KERNELS = Package("kernels", at_least="0.19.1", module="kernels")


class HubExtension(_Extension):
    """Set `repository` and `revision`, and define `adapt`. It downloads only if asked by name.

    Once it is in Hugging Face's cache, it serves unasked and with no network, unless it depends on
    other repositories. A branch that was downloaded is not updated, so prefer a commit.
    """

    repository: str | os.PathLike[str] = ""  # a name on the Hub; a Path is a folder
    revision: str | None = None
    trust_remote_code = False

    _fetched: ModuleType | None = None
    _failure: Refusal | None = None

    def adapt(self, module: ModuleType) -> Any:
        """From the repository's module, a callable with the op's signature, or launches."""
        raise NotImplementedError(f"{type(self).__name__} must define adapt(module)")

    def load(self) -> Any:
        import kernels

        if self._fetched is None and (refusal := self._missing()):
            raise RefusalError(refusal)
        return self.adapt(self._fetched or kernels.get_local_kernel(self._folder()))

    def _fetch(self, machine: Machine) -> None:
        if self._fetched or any(self._unready(machine)) or not self._missing():
            return
        import kernels

        trust = self.trust_remote_code
        try:
            if isinstance(self.repository, str):
                self._fetched = kernels.get_kernel(
                    self.repository, revision=self.revision, trust_remote_code=trust
                )
            else:
                self._fetched = kernels.get_local_kernel(self._folder(), trust_remote_code=trust)
        except Exception as error:
            self._failure = refusal_from(error, f"fetching {self.repository}")

    def _machine_refusals(self, machine: Machine) -> Iterator[Refusal]:
        if refusals := [*self._unready(machine)]:
            yield from refusals
        elif self._fetched is None and (refusal := self._missing()):
            yield self._failure or refusal

    def _unready(self, machine: Machine) -> Iterator[Refusal]:
        yield from super()._machine_refusals(machine)
        yield from filter(None, [_KERNELS.unmet(machine, None)])
        if not isinstance(self.repository, str):
            if not os.path.isdir(self.repository):
                yield Refusal(f"repository {self.repository} is not a folder", broken=True)
        elif not (self.repository and self.revision):
            yield Refusal(f"{type(self).__name__} must set repository and revision", broken=True)

    def _missing(self) -> Refusal | None:
        """What loading it would have to download."""
        import kernels

        fix = f"ask for it by name, as with KERNEL_LOADER_PREFER={self.name}"
        try:
            builds = self._folder().glob("**/metadata.json")
        except (FileNotFoundError, ValueError):
            where = f"{self.repository} at {self.revision}"
            return Refusal(f"no build of {where} for this system has been downloaded", fix)
        # `kernels` asks the Hub for these at every load.
        if any(kernels.Metadata.read_from_file(build).kernel_depends for build in builds):
            return Refusal(f"{self.repository} needs other repositories from the Hub", fix)
        return None

    def _folder(self) -> Path:
        import kernels

        if not isinstance(self.repository, str):
            return Path(self.repository)
        # Its publisher was checked when it was downloaded.
        found: Path = kernels.install_kernel(
            self.repository, revision=self.revision, local_files_only=True, trust_remote_code=True
        )
        return found
