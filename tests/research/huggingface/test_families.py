import contextlib
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import GPT2, LLAMA, MIXTRAL

import treadle
from treadle.experiments.recipes import RECIPES
from treadle.research.huggingface.families import from_settings, to_settings
from treadle.research.huggingface.rope import ORIGINAL
from treadle.research.model.options import RopeScaling

QWEN = LLAMA | {"model_type": "qwen2", "sliding_window": 8}
LLAMA3 = {"factor": 32, "low_freq_factor": 2, "high_freq_factor": 5, "original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (LLAMA | {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, "GemmaForCausalLM"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        (LLAMA | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        (LLAMA | {"hidden_act": "relu"}, "hidden_act is relu"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_scaling.rope_type is dynamic"),
        (LLAMA | {"rope_scaling": {"type": "yarn", "factor": 4, "tilt": 2}}, "rope_scaling.tilt is 2"),
        (LLAMA | {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling lacks factor"),
        (
            LLAMA | {"rope_parameters": {"partial_rotary_factor": 0.5}},
            "rope_parameters.partial_rotary_factor",
        ),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers cannot be 0"),
        (QWEN | {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types is chunked_attention"),
        (QWEN | {"layer_types": ["full_attention"]}, "layer_types lists 1 layers of 2"),
        (LLAMA | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types mixes"),
        (MIXTRAL | {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types mixes"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func is softmax"),
        ({"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        (GPT2 | {"activation_function": "relu"}, "activation_function is relu"),
        (GPT2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, name):
    with pytest.raises(treadle.InputError, match=name):
        from_settings(settings)


def test_an_unknown_field_is_not_ignored_in_silence(capsys):
    from_settings(LLAMA | {"logit_scale": 2, "use_cache": True})
    assert "Ignoring logit_scale in config.json" in capsys.readouterr().err


def test_a_class_that_is_computed_loads_whatever_its_model_type():
    yarn = {"type": "yarn", "factor": 32, "beta_fast": 1, "beta_slow": 1, ORIGINAL: 4096}
    deepseek = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "rope_scaling": yarn}
    kimi = deepseek | {"model_type": "kimi_k2", "auto_map": {"AutoModel": "own.DeepseekV3Model"}}
    assert from_settings(kimi) == from_settings(deepseek)
    with pytest.raises(treadle.InputError, match=r"sets logit_scale.*set model_type to deepseek_v3"):
        from_settings(kimi | {"logit_scale": 2})


def test_a_class_and_a_model_type_of_two_families_are_refused_only_if_they_differ():
    mixed = LLAMA | {"architectures": ["MistralForCausalLM"]}
    assert from_settings(mixed | {"sliding_window": None}) == from_settings(LLAMA)
    with pytest.raises(treadle.InputError, match=r"differ in model\.window\. Set model_type to mistral"):
        from_settings(mixed)


@pytest.mark.parametrize(("stated", "context"), [(32, 128), (128, 128), (200, 200)])
def test_yarn_extends_the_context(stated, context):
    yarn = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
    assert from_settings(LLAMA | {"max_position_embeddings": stated, "rope_scaling": yarn})[1] == context


def test_both_spellings_of_rope_scaling_give_the_same_model():
    scaling = LLAMA3 | {"rope_type": "llama3"}
    old = from_settings(LLAMA | {"rope_theta": 5e5, "rope_scaling": scaling})[0]
    assert old == from_settings(LLAMA | {"rope_parameters": scaling | {"rope_theta": 5e5}})[0]
    assert (old.rope_theta, old.rope_scaling) == (5e5, RopeScaling(32, 2, 5, 16))


def test_qwen_s_window_counts_only_where_it_is_switched_on():
    switched = [{}, {"use_sliding_window": True}, {"use_sliding_window": True, "max_window_layers": 0}]
    assert [from_settings(QWEN | each)[0].window for each in switched] == [None, None, 8]


def test_neox_s_fields_may_come_under_both_their_names(capsys):
    old = {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500}
    assert from_settings(old | {"partial_rotary_factor": 0.5, "rope_theta": 500}) == from_settings(old)
    assert not capsys.readouterr().err


def test_code_that_transformers_has_taken_in_is_no_reason_to_refuse():
    settings = {"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}
    assert from_settings(settings) == from_settings({"model_type": "phi3"})


@pytest.mark.parametrize(
    ("kind", "prefix", "pattern"),
    [("deepseek_v3", 3, 0), ("gemma3_text", 0, 6), ("qwen3_next", 0, 4), ("olmo2", 0, 0)],
)
def test_layers_that_differ_become_the_shortest_pattern(kind, prefix, pattern):
    model = from_settings({"model_type": kind})[0]
    assert (len(model.prefix), len(model.pattern)) == (prefix, pattern)


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_any_order_of_layers_is_kept(local):
    kinds = ["sliding_attention" if each else "full_attention" for each in local]
    model = from_settings(
        QWEN | {"use_sliding_window": True, "num_hidden_layers": len(kinds), "layer_types": kinds}
    )[0]
    assert [each.window == 8 for each in model.each_layer] == local


def test_a_config_json_alone_is_a_recipe(tmp_path):
    settings = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    config = treadle.recipe(tmp_path / "config.json")
    assert config == treadle.recipe(tmp_path)
    assert (config.model.experts, config.model.sinks, config.model.scan) == (128, True, True)


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_has_an_equivalent(name):
    model = treadle.recipe(name).model
    settings = to_settings(replace(model, vocab_size=300), 64)
    assert from_settings(settings)[0].mlp_size == model.mlp_size


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"activation": "gelu"}, "Qwen3 has no model.activation=gelu"),
        ({"sinks": True}, "Qwen3 has no model.sinks=true"),
        ({"pattern": ({}, {"rope_theta": 5.0})}, "Qwen3 has no model.rope_theta=5.0 in layer 1"),
        ({"norm": "layer"}, "model.norm=layer"),
        ({"block": treadle.Config()}, "model.block is your own"),
    ],
)
def test_a_model_with_no_equivalent_is_refused_naming_the_option(changes, fault):
    with pytest.raises(treadle.InputError, match=fault):
        to_settings(replace(treadle.recipe("tiny").model, vocab_size=257, **changes), 64)


@given(
    st.builds(
        treadle.ModelConfig,
        vocab_size=st.just(257),
        kv_heads=st.sampled_from([2, 4]),
        qk_norm=st.booleans(),
        bias=st.sampled_from(["none", "qkv", "attention", "all"]),
        window=st.sampled_from([None, 9]),
        rope_scaling=st.sampled_from([None, RopeScaling(4)]),
        experts=st.sampled_from([0, 4]),
        tie_embeddings=st.booleans(),
        head_width=st.sampled_from([16, 32]),
        mlp_width=st.just(96),
    )
)
def test_a_model_is_refused_or_comes_back_whole(model):
    with contextlib.suppress(treadle.InputError):
        assert from_settings(to_settings(model, 64)) == (model, 64)
