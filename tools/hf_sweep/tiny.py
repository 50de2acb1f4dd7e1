"""A tiny random model of any architecture."""

import copy

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (
        transformers.AutoModelForSeq2SeqLM,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
}
VOCABULARY = 256
MOST_WEIGHTS = 50_000_000

# Windows, chunks and caps are small enough to bite on a dozen tokens.
_SIZES = {
    1: "n_group topk_group num_expert_group n_groups mamba_n_groups",
    2: """num_key_value_heads num_kv_heads num_query_groups swa_num_key_value_heads
        num_experts_per_tok num_experts_per_token moe_k moe_topk zero_expert_num o_groups
        linear_num_key_heads n_input_layers n_output_layers n_recurrent_layers num_layers_per_stack
        conf_num_hidden_layers speech_encoder_layers t2u_encoder_layers t2u_decoder_layers depth
        encoder_layers decoder_layers num_decoder_layers num_encoder_layers num_blocks
        num_self_attends_per_block split_ngram_parts heads_per_ngram attn_logit_softcapping
        max_window_layers""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        swa_num_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        index_n_heads index_num_heads indexer_n_heads linear_num_value_heads linear_num_heads
        attention_chunk_size local_radius attention_window global_block_size""",
    5: "sliding_window sliding_window_size window_size attention_window_size",
    6: "local_attention",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads index_topk
        mamba_chunk_size chunk_size mamba_d_state state_size ssm_state_size mamba_dt_rank
        time_step_rank""",
    16: """head_dim d_kv d_head dim_head kv_channels qk_head_dim v_head_dim swa_head_dim
        global_head_dim index_head_dim indexer_head_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim mamba_d_head mamba_head_dim mamba_headdim kv_lora_rank q_lora_rank
        o_lora_rank hidden_size_per_layer_input query_pre_attn_scalar hc_lowrank adapter_rank""",
    64: """hidden_size d_model n_embd dim emb_dim embedding_size embedding_dim word_embed_proj_dim
        cross_attention_hidden_size encoder_hidden_size input_embedding_size output_embedding_size
        lru_width out_hidden_size output_dim pooler_hidden_size prediction_head_size ple_embed_dim
        true_hidden_size intra_bottleneck_size hidden_size_global backbone_hidden_size
        audio_hidden_size adapter_in_dim adapter_out_dim adapter_input_size
        vision_output_dim projector_input_dim projector_output_dim""",
    128: "mamba_d_ssm",
    VOCABULARY: """vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size unpadded_vocab_size
        vocab_size_per_layer_input entity_vocab_size ngram_vocab_size_base shape_vocab_size
        encoder_hash_byte_group_vocab max_position_embeddings n_positions""",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_WIDTHS = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_ff", "dff", "dim_ff", "mlp_dim")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

# What an architecture's defaults leave unset, or what its tiny sizes must satisfy.
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["full_attention", "conv"]}
_SHARED = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16}
SETTINGS = {
    "blt": {"use_cache": False},
    "bamba": {"attn_layer_indices": [0], "mamba_d_head": 16},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [3, 3, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots3_note_text": {"num_key_value_heads": 4, "per_layer_config": None},
    "dory": {"num_hidden_layers": 6, "layer_types": None},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "esm": {
        "vocab_size": VOCABULARY,
        "pad_token_id": 1,
        "position_embedding_type": "rotary",
        "token_dropout": True,
        "mask_token_id": 4,
    },
    "esmc": {"num_key_value_heads": 4, "vocab_size": VOCABULARY},
    "gemma3n_text": _SHARED
    | {
        "num_kv_shared_layers": 2,
        "intermediate_size": 32,
        "activation_sparsity_pattern": [0.0] * 4,
    },
    "gemma4_text": _SHARED | {"num_kv_shared_layers": 2, "per_layer_config": None},
    "granitemoehybrid": _HYBRID | {"layer_types": ["full_attention", "linear_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
    "kolibri1_1": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "indexed_attention"],
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_num_heads": 2,
        "mlp_only_layers": [0],
    },
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID | {"num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 16},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "num_hidden_layers": 2},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 5,
        "layers_block_type": None,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "linear_attention"]},
}


def _layers_to_keep(fields):
    """The first layers, one of each other kind, and one after: it reads what attention wrote."""
    depth = next((fields[name] for name in _DEPTHS if type(fields.get(name)) is int), 0)
    lists = [v for v in fields.values() if isinstance(v, list | tuple) and len(v) == depth]
    kinds = [repr([values[layer] for values in lists]) for layer in range(depth)]
    firsts = sorted(map(kinds.index, set(kinds)))[:4]
    return depth, sorted({0, 1, *firsts, max(firsts, default=0) + 1} & set(range(depth)))


def _shrunk(name, value, depth, layers):
    if isinstance(value, list | tuple) and len(value) == depth > 2:
        return [_shrunk(name, value[layer], 0, []) for layer in layers]
    if type(value) not in (int, float):
        return value
    if name in _DEPTHS:
        return len(layers)
    if "token_i" in name:
        return value if value < 16 else 3 + value % 13
    if any(width in name for width in _WIDTHS):
        return min(value, 32)
    return min(value, type(value)(SIZES.get(name, value)))


def _shrink(config, derive, grouped):
    """With `derive`, only the sizes are passed, and the config works out the rest again."""
    fields = config.to_dict()
    depth, layers = _layers_to_keep(fields)
    small = {name: _shrunk(name, value, depth, layers) for name, value in fields.items()}
    if not grouped and "num_key_value_heads" in small:
        small["num_key_value_heads"] = small.get("num_attention_heads")
    if "qk_rope_head_dim" in small and fields.get("head_dim") == fields["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if isinstance(overrides := fields.get("per_layer_config"), dict):
        small["per_layer_config"] = {
            layers.index(int(layer)): {k: _shrunk(k, v, 0, []) for k, v in values.items()}
            for layer, values in overrides.items()
            if int(layer) in layers
        }
    if derive:
        small = {k: v for k, v in small.items() if v != fields[k] and not isinstance(v, list)}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            small[name] = _shrink(value, derive, grouped)
    small.pop("model_type", None)
    return type(config)(**small | SETTINGS.get(config.model_type, {}))


def randomise(model):
    """The usual small weights make attention nearly uniform, which would hide its faults."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim > 1 and weight.numel():
                weight.normal_(std=weight.shape[-1] ** -0.5 if weight.shape[-1] > 8 else 0.3)
            elif weight.is_floating_point():
                weight.add_(0.1 * torch.randn_like(weight))
    return model.eval()


def from_config(kind, config, implementation):
    return KINDS[kind][0].from_config(
        copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
    )


def _attempt(kind, name, settings, derive, grouped):
    config = _shrink(AutoConfig.for_model(name), derive, grouped)
    if kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    config.update(settings)
    with torch.device("meta"):
        weights = from_config(kind, config, "eager").num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"{weights} weights")
    torch.manual_seed(0)
    model = randomise(from_config(kind, config, "eager"))
    tokens = torch.randint(20, 200, (2, 12))
    with torch.no_grad():
        logits = model(**inputs(model, tokens, attention_mask=torch.ones_like(tokens))).logits
    if not logits.isfinite().all():
        raise ValueError("eager logits are not finite")
    return model


def build(kind, name, **settings):
    """A model with eager attention that is known to run."""
    errors = []
    for derive, grouped in ((False, True), (False, False), (True, True), (True, False)):
        try:
            return _attempt(kind, name, settings, derive, grouped)
        except Exception as error:
            errors.append(error)
    raise errors[0]


def inputs(model, tokens, **others):
    """Arguments for `model`. An encoder-decoder gets the same on both sides."""
    arguments = {"input_ids": tokens, **others}
    if model.config.is_encoder_decoder:
        arguments |= {f"decoder_{name}": value for name, value in arguments.items()}
    return arguments
