"""Sorts, searches and mixtures of experts through `torch.compile`, beside eager PyTorch."""

import pytest
import torch
import transformers
from test_torch_compile import close, compiled, segments  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:backlit")


def test_sorts_and_searches():
    def function(x, tied, table):
        return [
            *x.topk(3, 0, largest=False),
            *tied.sort(stable=True, descending=True),
            tied.argsort(dim=0, stable=True),
            *x.kthvalue(4),
            *x.kthvalue(9),
            *x.median(1),
            *x.nanmedian(1, keepdim=True),
            x.nanmedian(),
            torch.searchsorted(table, x[:2], right=True),
            torch.searchsorted(table[0], x),
            torch.bucketize(tied, table[1]),
            torch.isin(tied, table[0].long()),
            torch.histc(tied.float(), 4, 0, 3),
            torch.histc(table, 7),
        ]

    torch.manual_seed(0)
    x, table = torch.randn(5, 10), torch.randn(2, 200).sort().values
    x[1, 3] = torch.nan
    inputs = x.requires_grad_(), torch.randint(-1, 5, (4, 30)), table
    ours, theirs = compiled(function, "cpu")(*inputs), function(*inputs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    total = lambda results: sum(y.nansum() for y in results if y.requires_grad)
    close(*(torch.autograd.grad(total(each), x) for each in (ours, theirs)))


@pytest.mark.parametrize(
    "shapes",
    [[(24, 8), (3, 8, 16)], [(8, 24), (24, 16)], [(3, 8, 16), (16, 24)], [(3, 8, 16), (3, 16, 8)]],
)
def test_each_form_of_grouped_mm(shapes):
    """Small integers, whose sums bfloat16 holds exactly."""
    inputs = [torch.randint(-2, 3, each).bfloat16().requires_grad_() for each in shapes]
    ends = None if len(shapes[0] + shapes[1]) == 6 else torch.tensor([8, 8, 24], dtype=torch.int32)
    function = lambda x, y: torch._grouped_mm(x, y, ends)
    ours, theirs = compiled(function, "numpy")(*inputs), function(*inputs)
    seed = torch.randint_like(theirs, -2, 3)
    gradients = (torch.autograd.grad(y, inputs, seed) for y in (ours, theirs))
    torch.testing.assert_close((ours, next(gradients)), (theirs, next(gradients)), rtol=0, atol=0)


SMALL = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 50}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "use_cache": False}
SMALL |= {"num_experts_per_tok": 2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "first_k_dense_replace": 0, "n_routed_experts": 8}
NARROW = {"moe_intermediate_size": 16}
MODELS = {
    "Mixtral": {"num_local_experts": 4},
    "Olmoe": {"num_experts": 4},
    "Qwen2Moe": {"num_experts": 4, "shared_expert_intermediate_size": 16, **NARROW},
    "Qwen3Moe": {"num_experts": 4, **NARROW},
    "GptOss": {"num_local_experts": 4, "head_dim": 16},
    "DeepseekV3": {"n_group": 2, "topk_group": 1, **LATENT, **NARROW},
    "GraniteMoe": {"num_local_experts": 4},
}


@pytest.mark.parametrize(
    "name", [x if x == "Mixtral" else pytest.param(x, marks=pytest.mark.slow) for x in MODELS]
)
def test_a_mixture_of_experts_is_one_program_each_way(name, segments):  # noqa: F811
    torch.manual_seed(0)
    kind, tokens = getattr(transformers, f"{name}ForCausalLM"), torch.randint(1, 50, (2, 9))
    model = kind(kind.config_class(**SMALL | MODELS[name]))
    loss, weights = lambda: model(tokens, labels=tokens).loss, list(model.parameters())
    ours, theirs = compiled(loss, "numpy")(), loss()
    close(ours, theirs)
    close(*(torch.autograd.grad(y, weights, materialize_grads=True) for y in (ours, theirs)))
    forward, backward = (each.executable.ir("ten") for each in segments)
    assert (forward.count("ten.ragged_dot"), backward.count("ten.ragged_dot")) == (2, 4)
    assert "ten.argsort" not in backward
