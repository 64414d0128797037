"""Small checkpoints on disk in the published models' formats, each beside its values in fp32."""

import json
import re
import shutil
from typing import NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from fp8.layers import E8M0
from moe.cases import FORMATS, random_weight

from . import models
from .models import transformers

WIDTH = 128


class Recipe(NamedTuple):
    family: str
    dense: str
    experts: str


RECIPES = {
    "V4": Recipe("deepseek_v4", "128x128-e8m0", "mxfp4"),
    "V4 base": Recipe("deepseek_v4", "128x128-fp32", "128x128-fp32"),
    "32x32": Recipe("deepseek_v4", "32x32-e8m0", "32x32-e8m0"),
    "GLM-5": Recipe("glm5_next", "128x128-fp32", "128x128-fp32"),
}

# The weights that are in FP8, what their scales are called, and the modules that keep their type.
_LAYOUTS = {
    "deepseek_v4": (r"(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|\.w[123])\.weight", "scale", None),
    "glm5_next": (
        r"layers.*mlp.*_proj\.weight",
        "weight_scale_inv",
        [".*self_attn", "model.visual", "lm_head"],
    ),
}


def write(folder, recipe):
    """Into `folder / "quantized"`, and the same values into `folder / "wide"`."""
    pattern, scale_name, kept = _LAYOUTS[recipe.family]
    sizes = {"o_lora_rank": WIDTH} if recipe.family == "deepseek_v4" else {"intermediate_size": WIDTH}
    model = models.build(recipe.family, moe_intermediate_size=WIDTH, swiglu_limit=1.5, **sizes)
    model.save_pretrained(folder / "wide")
    shutil.copytree(folder / "wide", folder / "quantized")
    wide = load_file(folder / "quantized/model.safetensors")
    quantized = dict(wide)
    for seed, name in enumerate(sorted(filter(re.compile(pattern).search, wide))):
        form = FORMATS[recipe.experts if ".experts." in name else recipe.dense]
        weight = random_weight(wide[name].shape, form, seed)
        wide[name] = weight.values().float()
        quantized[name] = weight.data.view(torch.int8) if form.is_mxfp4 else weight.data
        quantized[name.removesuffix("weight") + scale_name] = weight.scale
    save_file(wide, folder / "wide/model.safetensors", {"format": "pt"})
    save_file(quantized, folder / "quantized/model.safetensors", {"format": "pt"})

    dense, path = FORMATS[recipe.dense], folder / "quantized/config.json"
    config = json.loads(path.read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": dense.block,
        "scale_fmt": "ue8m0" if dense.scale_type == E8M0 else "float",
        "modules_to_not_convert": kept,
    }
    if recipe.experts == "mxfp4":
        config["expert_dtype"] = "fp4"
    path.write_text(json.dumps(config))
    return type(model)


def load(kind, folder, device="cpu", **options):
    """Where it sees no GPU, transformers would widen the weights, as it has no kernels for the CPU."""
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    with mock.patch.object(quantizer, "validate_environment"):
        model, keys = kind.from_pretrained(folder, device_map=device, output_loading_info=True, **options)
    assert not any(keys.values())
    return model
