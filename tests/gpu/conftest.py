import sys
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import Mock

import pytest
import torch
import transformers

from gpu_jobs import DEVICE, DRY_RUN

# A GPU machine may lack the package's two ways to zstd. The package then reads a part as it does a
# repacked one, through h5py, to which harness has given the build's own filter.
if lacking := [name for name in ("hdf5plugin", "zstandard") if not find_spec(name)]:
    sys.modules |= dict.fromkeys(lacking, Mock())
    import_module("llmbatch._stored_array")._FILTERS = None

# cuDNN's attention spends longer planning for each length than these tests spend computing.
torch.backends.cuda.enable_cudnn_sdp(False)
# oracle.load() checks what Transformers' long reports say, and they would bury the figures.
transformers.logging.set_verbosity_error()


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """Four random layers of Llama-3-8B's width, with its vocabulary."""
    hidden, mlp, vocab = (128, 448, 1500) if DRY_RUN else (4096, 14336, 128256)
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=mlp,
        vocab_size=vocab,
        num_hidden_layers=4,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=16 if DRY_RUN else 128,
        max_position_embeddings=512 if DRY_RUN else 2048,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 5e5},
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    folder = tmp_path_factory.mktemp("wide")
    model.save_pretrained(folder)
    del model
    yield folder
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
