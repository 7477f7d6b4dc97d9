"""Kernels for the models of Hugging Face transformers."""

import transformers
from packaging.version import Version

if Version(transformers.__version__).release < (5, 27):
    raise ImportError(
        f"kernel-loader needs transformers 5.27 or later, but {transformers.__version__} is "
        'installed; run: pip install --upgrade "transformers>=5.27"'
    )

from kernel_loader._patching.describe import describe
from kernel_loader._patching.patch import patch, unpatch
from kernel_loader._patching.quantizing.quantize import quantize
from kernel_loader.integrations.transformers.attention.function import register
from kernel_loader.integrations.transformers.gguf.load import from_gguf

__all__ = ["describe", "from_gguf", "patch", "quantize", "register", "unpatch"]
