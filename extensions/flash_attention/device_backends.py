"""The extensions of `flash_attention` that go through torch or one of its device plugins."""

from kernel_loader.extensions.builtin_extension import BuiltinExtension


class FlashAttentionSdpa(BuiltinExtension):
    name = "flash_attention_sdpa"
    op = "flash_attention"
    priority = 20
    features = (
        *("causal", "bool_mask", "float_mask", "dropout", "window", "packed", "padded"),
        *("gqa", "value_dim", "empty", "backward", "mask_grad", "subclass"),
    )


DEVICE_EXTENSIONS = (FlashAttentionSdpa,)
