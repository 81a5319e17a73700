"""SigLIP's encoder and SmolVLM in transformers' terms: their fields, their processors and their tensors."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.config import sections
from treadle.research.huggingface.families import to_settings
from treadle.research.huggingface.table import FAMILIES, TANH
from treadle.research.huggingface.tensors import Tensor, tensors_of
from treadle.research.huggingface.traits import Settings, unimplemented
from treadle.research.model.parts import Vision
from treadle.storage import Location, read_json
from treadle.terminal import warn

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network

# What SmolVLM's processor writes around an image.
EDGE, WHOLE, IMAGE = "<fake_token_around_image>", "<global-img>", "<image>"
_FRAME = {"before": EDGE + WHOLE, "after": EDGE}
_FIELDS = {
    "size": "image_size",
    "patch": "patch_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "norm_eps": "layer_norm_eps",
}
# What transformers assumes of a field that is absent.
_SIGLIP = {"size": 224, "patch": 16, "layers": 12, "width": 768, "heads": 12, "mlp_width": 3072}
_SIGLIP_PROCESSOR = {"resample": 3}
_SMOLVLM = _SIGLIP | {"patch": 32, "width": 1152, "heads": 16}
_SMOLVLM_PROCESSOR = {"resample": 1}
_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_OUTSIDE = {
    "patches": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding",
    "norm": "post_layernorm",
}
_INSIDE = {
    "attention_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
    **{f"attention.{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
}


def read_encoder(settings: Settings, folder: Location) -> dict[str, Any]:
    """The keys of `model.vision` that the encoder in a folder, with this config.json, fixes."""
    siglip = str(settings.get("model_type")).startswith("siglip")
    own = settings.get("vision_config", settings if siglip else {})
    processor = (_SIGLIP_PROCESSOR if siglip else _SMOLVLM_PROCESSOR) | _processor(folder)
    for given, key, allowed in (
        (own, "hidden_act", TANH),
        (own, "num_channels", [3]),
        (processor, "resample", [*_FILTERS]),
        (processor, "do_rescale", [True]),
        (processor, "do_normalize", [True]),
    ):
        if given.get(key, allowed[0]) not in allowed:
            raise unimplemented(key, given[key])
    if not math.isclose(factor := processor.get("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        raise unimplemented("rescale_factor", factor)
    options: dict[str, Any] = {"norm_eps": 1e-6} | (_SIGLIP if siglip else _SMOLVLM)
    options |= {ours: own[theirs] for ours, theirs in _FIELDS.items() if theirs in own}
    colours = {key: processor.get(f"image_{key}", [0.5] * 3) for key in ("mean", "std")}
    options |= colours | {"resample": _FILTERS[processor["resample"]]}
    checked = sections.from_tree(Vision, options, "model.vision")
    return {key: getattr(checked, key) for key in options}


def read_smolvlm(settings: Settings, folder: Location) -> Vision:
    encoder, processor = read_encoder(settings, folder) | _FRAME, _processor(folder)
    encoder |= {"merge": settings.get("scale_factor", 2), "token": settings.get("image_token_id", 128_257)}
    if processor:
        if processor.get("max_image_size", {"longest_edge": 364}) != {"longest_edge": encoder["size"]}:
            raise unimplemented("max_image_size", processor.get("max_image_size"))
        if processor.get("do_image_splitting", True):
            if not processor.get("do_resize", True):
                raise unimplemented("do_resize", False)
            encoder["tile_edge"] = processor.get("size", {"longest_edge": 4 * 364}).get("longest_edge")
    return sections.from_tree(Vision, encoder, "model.vision")


def as_smolvlm(
    network: Network, context: int, tokenizer: Tokenizer | None
) -> tuple[Settings, list[Tensor], dict[str, Settings]]:
    """The config.json, the tensors and the processor's files of the SmolVLM that computes the same."""
    settings = smolvlm_settings(network.model, context)
    tensors = smolvlm_tensors(tensors_of(FAMILIES["llama"], network), network)
    return settings, tensors, _processor_files(network.model.vision, tokenizer)


def smolvlm_settings(model: Any, context: int) -> Settings:
    vision, text = model.vision, to_settings(replace(model, vision=None), context, "llama")
    if text["model_type"] != "llama":
        raise InputError(
            f"A model that reads images is exported as SmolVLM, whose decoder is a Llama. This one's is a "
            f"{FAMILIES[text['model_type']].name}."
        )
    if vision.projector != "linear":
        raise InputError(
            f"SmolVLM has no model.vision.projector={vision.projector}, so this cannot be exported."
        )
    if vision.placeholder(model.vocab_size) >= model.vocab_size:
        raise InputError(
            "transformers needs an image's placeholder to be in the vocabulary. Add model.vision.token=ID, "
            "with an id that no text gives. No weight depends on which."
        )
    sizes = replace(vision, mlp_width=model.encoder.mlp_size)
    return {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "image_token_id": vision.token,
        "scale_factor": vision.merge,
        "tie_word_embeddings": model.tie_embeddings,
        "text_config": text,
        "vision_config": {theirs: getattr(sizes, ours) for ours, theirs in _FIELDS.items()},
    }


def _processor_files(vision: Vision, tokenizer: Tokenizer | None) -> dict[str, Settings]:
    """Those from which transformers makes the model's inputs as Treadle does, by name."""
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "image_mean": vision.mean,
        "image_std": vision.std,
        "resample": {name: number for number, name in _FILTERS.items()}[vision.resample],
        "do_resize": bool(vision.tile_edge),
        "do_image_splitting": bool(vision.tile_edge),
        "size": {"longest_edge": vision.tile_edge or vision.size},
        "max_image_size": {"longest_edge": vision.size},
    }
    files: dict[str, Settings] = {"preprocessor_config.json": images}
    framed = {"before": vision.before, "after": vision.after} == _FRAME
    if not (framed and tokenizer and tokenizer.special.get(IMAGE) == vision.token):
        warn(
            "This model's images are not marked as SmolVLM's are, so the export has an image processor and "
            f"no AutoProcessor. Put {vision.tokens} ids of {vision.token} where each image goes."
        )
        return files
    files["processor_config.json"] = {"processor_class": "Idefics3Processor", "image_seq_len": vision.tokens}
    if tokenizer.chat_template:
        files["chat_template.json"] = {"chat_template": tokenizer.chat_template}
    return files


def smolvlm_tensors(text: list[Tensor], network: Network) -> list[Tensor]:
    """All of the model's, given those of its decoder as a Llama."""
    inputs, outputs = network.weights[ours := "projector.out.kernel"].shape
    theirs = "model.connector.modality_projection.proj.weight"
    return [
        *(replace(tensor, name=tensor.name.replace("model.", "model.text_model.", 1)) for tensor in text),
        *encoder_tensors(network, "model.vision_model."),
        Tensor(theirs, (outputs, inputs), (ours,), (outputs,), transposed=True),
    ]


def encoder_tensors(network: Network, prefix: str) -> list[Tensor]:
    tensors, side = [], network.model.vision.patch
    for name, weight in network.weights.items():
        if not name.startswith("vision."):
            continue
        module, _, kind = name.removeprefix("vision.").removeprefix("layers.").rpartition(".")
        shape, suffix = weight.shape[bool(weight.layers) :], ".bias" if kind == "bias" else ".weight"
        shape = shape[::-1] if kind == "kernel" else shape
        if name == "vision.patches.kernel":  # Theirs is a convolution.
            shape = (shape[0], 3, side, side)
        same: Any = {"weights": (name,), "widths": weight.shape[-1:], "transposed": kind == "kernel"}
        if weight.layers is None:
            tensors.append(Tensor(prefix + _OUTSIDE[module or kind] + suffix, shape, **same))
        for layer in weight.layers or ():
            theirs = f"{prefix}encoder.layers.{layer}.{_INSIDE[module]}{suffix}"
            tensors.append(Tensor(theirs, shape, index=(layer,), **same))
    return tensors


def _processor(folder: Location) -> Settings:
    """transformers 5 nests the image processor's settings in the processor's, and prefers those."""
    own, outer = (
        read_json(file) if (file := folder / f"{name}_config.json").is_file() else {}
        for name in ("preprocessor", "processor")
    )
    return outer.get("image_processor") or own
