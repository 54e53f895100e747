"""Any family of language models in miniature, and how far our pass is from its eager, padded pass in transformers."""

import copy
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from accelerate.utils import send_to_device

from acctrain import Mean
from acctrain.hf.losses.passes import language_model_loss, summed_token_loss
from acctrain.hf.packing.batches import Collator, Example
from acctrain.hf.packing.families import packs_for_generating
from acctrain.hf.packing.fitting import fit_out

SHORT, LONG = [5, 31, 2, 9, 17, 3, 12], [150, 3, 71]  # in shared rows, and with a call for each
TOLERANCE = 2e-4  # of a gradient's norm; fp32 rounds to about a tenth of it
_MOST_PARAMETERS = 20_000_000

# Each value, with the names that configs have for it. Windows, caps and scales are set so that they show.
_VALUES = [
    (128, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (32, "hidden_size d_model n_embd embedding_size emb_dim attention_hidden_size lru_width embedding_dim"),
    (48, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner n_inner dff ffn_hidden_size dim_ff"),
    (48, "dense_intermediate_size intermediate_size_mlp prefix_dense_intermediate_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (16, "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank hidden_size_per_layer_input laurel_rank"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    (2, "num_key_value_heads kv_n_heads num_global_key_value_heads num_kv_shared_layers"),
    (8, "head_dim kv_channels global_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim d_head dim_head"),
    (4, "rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace pad_token_id"),
    (256, "max_position_embeddings n_positions max_seq_len"),
    (6, "sliding_window attention_chunk_size attention_window_size"),
    (2, "max_window_layers sliding_window_pattern full_attention_interval attn_layer_period expert_layer_period"),
    (1, "attn_layer_offset expert_layer_offset"),
    (True, "use_sliding_window is_decoder"),
    (0.7, "attn_logit_softcapping final_logit_softcapping logit_scale"),
    (2.0, "logits_scaling embedding_multiplier"),
    (0.5, "router_aux_loss_coef aux_loss_coef moe_loss_weight"),
    (0.0, "router_jitter_noise layerdrop moe_jitter_eps"),
    (8, "mamba_d_state state_size ssm_state_size mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim"),
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim"),
    (2, "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads"),
    (16, "mamba_chunk_size chunk_size"),
    (0, "bos_token_id"),
    (2, "eos_token_id"),
]
_SMALL = {name: value for value, names in _VALUES for name in names.split()}
_SPECIFIC = {
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3": {"image_token_index": 127},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 6},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "opt": {"word_embed_proj_dim": 16},
}


def small_config(kind, **options):
    config_class = transformers.CONFIG_MAPPING[kind]
    return config_class(**_shrunk(config_class()) | _SPECIFIC.get(kind, {}) | options)


def _shrunk(config):
    """The arguments that make a config like this one, but small."""
    given = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            given[name] = _shrunk(value) | _SPECIFIC.get(value.model_type, {})
            given[name] |= {"model_type": value.model_type} if value.model_type else {}
        elif name in _SMALL:
            given[name] = _SMALL[name]
        elif ("dropout" in name or "pdrop" in name) and isinstance(value, float):
            given[name] = 0.0
        elif name.endswith(("layer_types", "layers_block_type")) and value:
            given[name] = (list(dict.fromkeys(value)) * 4)[:4]
    if "kv_lora_rank" in given:  # Latent attention has a key for each head.
        given["num_key_value_heads"] = 4
    return given


def small_model(config):
    """With eager attention, which applies every cap and sink, and with no weight left at 0 or 1 to hide a fault."""
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"It still has {size:,} parameters.")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.train()


def make_examples(lengths):
    random = np.random.default_rng(0)
    return [
        Example(random.integers(5, 100, size), (np.arange(size) >= size // 2).astype(np.uint8), index % 3)
        for index, size in enumerate(lengths)
    ]


def beginning_alike(examples):
    """All share two tokens. The two longest share so many that some scored ones are among them."""
    longest, *others = sorted(examples, key=lambda example: -len(example.ids))
    for number, example in enumerate(others):
        count = 2 if number else 2 * len(example.ids) // 3
        example.ids[:count] = longest.ids[:count]
    return examples


def padded(examples, types=False):
    def pad(arrays, value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(a).long() for a in arrays], True, value)

    inputs = {
        "input_ids": pad([example.ids for example in examples], 1),
        "attention_mask": pad([np.ones(len(example.ids)) for example in examples], 0),
    }
    marks = pad([example.marks for example in examples], 0)
    return inputs | ({"token_type_ids": marks} if types else {}), marks


def stock_loss(model, examples, *, balanced):
    inputs, marks = send_to_device(padded(examples), model.device)
    labels = inputs["input_ids"].where(marks == 1, -100)
    if balanced:
        return model(**inputs, labels=labels, use_cache=False, output_router_logits=True).loss
    logits = model(**inputs, use_cache=False).logits  # Given labels, some older families would not shift them.
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def our_loss(model, batch, balanced=True):
    if not balanced:
        return summed_token_loss(model, batch) / len(batch["marked"])
    loss = language_model_loss(model, batch)["loss"]
    mean = loss if isinstance(loss, Mean) else loss.function(*loss.tensors)
    return mean.total / mean.count


def gradient(model, loss):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [part.to_dense() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)]


def distance(model, loss, stock, expected):
    """The largest relative error, of the loss or of any parameter's gradient."""
    found, wanted = gradient(model, loss), gradient(stock, expected)
    floor = 1e-3 * max(part.norm() for part in wanted)  # Some gradients are nothing but rounding, as a key's bias has.
    errors = [(one - other).norm() / other.norm().clamp(min=floor) for one, other in zip(found, wanted, strict=True)]
    return torch.stack([*errors, (loss / expected - 1).abs()]).max().item()


class Comparison(NamedTuple):
    packed: bool
    balanced: bool
    from_padded: float
    """Our distance from the stock model on the same padded batch."""
    from_alone: float
    """Our token loss's distance from the stock model's on each example alone, where no other can be seen."""


def compare(model, lengths):
    examples, packed = beginning_alike(make_examples(lengths)), packs_for_generating(model.config)
    stock, ours = copy.deepcopy(model), fit_out(copy.deepcopy(model), packed=packed)
    batch = Collator(packed, pad_id=1, causal=True)(examples)
    balanced = not isinstance(language_model_loss(ours, batch)["loss"], Mean)
    from_padded = distance(ours, our_loss(ours, batch), stock, stock_loss(stock, examples, balanced=balanced))
    alone = sum(stock_loss(stock, [example], balanced=False) * int(example.marks.sum()) for example in examples)
    from_alone = distance(ours, our_loss(ours, batch, balanced=False), stock, alone / len(batch["marked"]))
    return Comparison(packed, balanced, from_padded, from_alone)


def half_precision_errors(kind, lengths, device, dtype=torch.bfloat16, *, checkpointed=False):
    """How far our gradient and the stock model's are from the true one under autocast, as shares of its norm."""
    stock, examples = small_model(small_config(kind)), make_examples(lengths)
    ours = fit_out(copy.deepcopy(stock), packed=True).to(device)
    if checkpointed:
        (getattr(ours, "activation_checkpointing_enable", None) or ours.gradient_checkpointing_enable)(
            {"use_reentrant": False}
        )

    def flat(model, loss):
        return torch.cat([part.flatten().cpu() for part in gradient(model, loss)])

    true = flat(stock, stock_loss(stock, examples, balanced=False))
    with torch.autocast(torch.device(device).type, dtype):
        mine = our_loss(ours, send_to_device(Collator(True, 1)(examples), device), balanced=False)
        theirs = stock_loss(stock.to(device), examples, balanced=False)
    return [((flat(*pair) - true).norm() / true.norm()).item() for pair in ((ours, mine), (stock, theirs))]
