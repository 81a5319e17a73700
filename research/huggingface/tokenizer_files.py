"""Writes a tokenizer so that `AutoTokenizer` gives a text, and a chat, the ids that Treadle does."""

import json
from pathlib import Path
from typing import Any

from treadle.data.chat.options import VARIABLES
from treadle.data.tokenizer import Tokenizer
from treadle.storage import read_json, write_json, write_whole

_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTER+|\p{N}| ?[^\sMARKS\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# For these model types, transformers 5 splits text by Qwen's pattern, whatever the tokenizer's files say.
_IMPOSED = {
    "qwen2": _QWEN.replace("LETTER", r"\p{L}").replace("MARKS", r"\p{L}"),
    "qwen3_5_moe_text": _QWEN.replace("LETTER", r"[\p{L}\p{M}]").replace("MARKS", r"\p{L}\p{M}"),
}
_PLAIN_CLASS = '''"""tokenizer.json as it is. It loads the same without `trust_remote_code`."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def write_tokenizer(folder: Path, tokenizer: Tokenizer, model_type: str | None, context: int) -> None:
    """`model_type` is that of the config.json beside it, if there is one."""
    tokenizer.save(folder)
    definition = read_json(folder / "tokenizer.json")
    settings = {key: value for key, value in tokenizer.settings.items() if key != "auto_map"}
    # A family's own class would take only the vocabulary from tokenizer.json, and bring its own rules.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    settings["model_max_length"] = max(context, settings.get("model_max_length", 0))
    if model_type in _IMPOSED and not _follows_qwen(definition, _IMPOSED[model_type]):
        # A tokenizer that names code is spared, and is then loaded by its class without that code.
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
        write_whole(folder / "tokenization_plain.py", _PLAIN_CLASS)
    if tokenizer.bos_id is not None and _add_start(definition, tokenizer):
        write_json(folder / "tokenizer.json", definition)

    variables = settings.get(VARIABLES, {})
    templates = {name: _with_defaults(text, variables) for name, text in tokenizer.chat_templates.items()}
    if list(templates) == ["default"]:
        settings["chat_template"] = templates["default"]
        write_whole(folder / "chat_template.jinja", templates["default"])
    elif templates:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    write_json(folder / "tokenizer_config.json", settings)
    if (older := folder / "special_tokens_map.json").is_file():  # transformers may prefer it to the settings.
        write_json(older, {key: settings.get(key, value) for key, value in read_json(older).items()})


def _follows_qwen(definition: dict[str, Any], pattern: str) -> bool:
    steps = (definition.get("pre_tokenizer") or {}).get("pretokenizers", [])
    return (
        definition.get("normalizer") == {"type": "NFC"}
        and not definition["model"].get("ignore_merges")
        and [each["type"] for each in steps] == ["Split", "ByteLevel"]
        and steps[0]["pattern"] == {"Regex": pattern}
        and not (steps[1].get("use_regex", True) or steps[1].get("add_prefix_space"))
    )


def _add_start(definition: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Has tokenizer.json put the start token first, and says whether it did not before.

    transformers 5 does not read `add_bos_token`.
    """
    token, earlier = tokenizer.settings.get("bos_token"), definition.get("post_processor")
    if not tokenizer.settings.get("add_bos_token") or not token or json.dumps(token) in json.dumps(earlier):
        return False
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [tokenizer.bos_id], "tokens": [token]}},
    }
    definition["post_processor"] = (
        {"type": "Sequence", "processors": [earlier, template]} if earlier else template
    )
    return True


def _with_defaults(template: str, variables: dict[str, Any]) -> str:
    """transformers stores no variables, so the template gives each its value unless the caller does."""
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in variables.items()
    ]
    return "".join(lines) + template.removeprefix("".join(lines))
