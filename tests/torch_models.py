"""Small models of well-known architectures, from `transformers`, with random weights."""

import torch
import transformers


def gpt2(dropout):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(50, (2, 9))
    model.loss_type = "ForCausalLM"
    return model, lambda model: model(tokens, labels=tokens).loss


def bert(dropout):
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.BertConfig(vocab_size=50, intermediate_size=40, **sizes, **rates)
    tokens, mask = torch.randint(50, (2, 9)), (torch.arange(9) < torch.tensor([[9], [6]])).long()
    labels = tokens.masked_fill(mask == 0, -100)
    model = transformers.BertForMaskedLM(config)
    return model, lambda model: model(tokens, attention_mask=mask, labels=labels).loss


def resnet(dropout):
    """ResNet-18's stem and blocks, with batch norm in training mode."""
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 6], "depths": [1, 1]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=5, **sizes)
    images, labels = torch.randn(3, 3, 21, 18), torch.randint(5, (3,))
    model = transformers.ResNetForImageClassification(config)
    model.config.problem_type = "single_label_classification"
    return model, lambda model: model(images, labels=labels).loss


MODELS = {"gpt2": gpt2, "bert": bert, "resnet": resnet}
