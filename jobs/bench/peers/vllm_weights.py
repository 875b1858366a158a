"""Mixed into vLLM's worker, by `worker_extension_cls`, where it has no checkpoint.

Its dummy weights all lie within 0.001 of 0, those of norms too. Gemma 4's activations then vanish,
and a GPU that is bound by its power multiplies zeros faster than other numbers.
"""

from typing import Any

import torch

DEVIATION = 0.02  # as llmbatch's dummy weights have


class LifelikeWeights:
    get_model: Any  # the worker's

    @torch.inference_mode()
    def make_weights_lifelike(self) -> None:
        """In place, so that the CUDA graphs stay valid. Every scale becomes about 1."""
        for module in self.get_model().modules():
            kind = type(module).__name__
            for weights in module.parameters(recurse=False):
                if weights.dtype == torch.bfloat16:
                    is_scale = "RMSNorm" in kind and kind != "GemmaRMSNorm"  # which adds the 1
                    weights.normal_(float(is_scale), DEVIATION)
            if hasattr(module, "layer_scalar"):
                module.layer_scalar.fill_(1)
