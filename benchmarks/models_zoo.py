"""Unmodified `transformers` models with random weights, and a batch for each.

All are in f32 and in training mode, without dropout.
"""

import torch
import transformers

BODY = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 3}
BODY |= {"num_attention_heads": 6}
WORDS = {"vocab_size": 4000}
DECODER = BODY | WORDS | {"num_key_value_heads": 2, "use_cache": False}
LENGTHS, CLASSES = (256, 200, 150, 90), 10


def text():
    tokens = torch.randint(3, WORDS["vocab_size"], (len(LENGTHS), max(LENGTHS)))
    return {"input_ids": tokens, "labels": tokens}


def padded(labels=()):
    """Text of unequal lengths, with a class for each row, or with `labels` tokens to predict."""
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    targets = torch.randint(3, WORDS["vocab_size"] if labels else CLASSES, (len(LENGTHS), *labels))
    return {"input_ids": text()["input_ids"], "attention_mask": mask.long(), "labels": targets}


def images(count, side):
    pixels = torch.randn(count, 3, side, side)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (count,))}


def made(name, **sizes):
    """The model of that class, with every rate of dropout at 0."""
    kind = getattr(transformers, name)
    if name.endswith("Classification"):
        sizes |= {"num_labels": CLASSES, "problem_type": "single_label_classification"}
    config = kind.config_class(**sizes)
    for part in (config, *(getattr(config, each) for each in config.sub_configs)):
        for key, value in vars(part or config).items():
            if "drop" in key and isinstance(value, float):
                setattr(part, key, 0.0)
    return kind(config)


def two_stacks(layers, heads, inner):
    """The sizes of an encoder and a decoder that are alike."""
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
    return {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}


def resnet18():
    sizes = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    return made("ResNetForImageClassification", layer_type="basic", **sizes), images(8, 160)


def mobilenetv2():
    return made("MobileNetV2ForImageClassification"), images(8, 160)


def vit():
    return made("ViTForImageClassification", **BODY), images(6, 224)


def bert():
    return made("BertForSequenceClassification", **BODY, **WORDS), padded()


def llama():
    return made("LlamaForCausalLM", **DECODER), text()


def mixtral():
    sizes = DECODER | {"intermediate_size": 512, "num_local_experts": 8}
    return made("MixtralForCausalLM", **sizes), text()


def t5():
    sizes = {"d_model": 384, "d_ff": 1024, "num_layers": 2, "num_heads": 6, "use_cache": False}
    model = made("T5ForConditionalGeneration", **sizes, **WORDS, decoder_start_token_id=0)
    return model, padded([64])


def whisper():
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    sizes = two_stacks(2, 6, 1536) | WORDS | {"max_source_positions": 500, "use_cache": False}
    model = made("WhisperForConditionalGeneration", **sizes, **ids, decoder_start_token_id=1)
    labels = torch.randint(3, WORDS["vocab_size"], (2, 48))
    return model, {"input_features": torch.randn(2, 80, 1000), "labels": labels}


def gpt2():
    sizes = {"n_embd": 384, "n_layer": 3, "n_head": 6, "bos_token_id": 0, "eos_token_id": 0}
    model = made("GPT2LMHeadModel", **sizes, **WORDS, use_cache=False)
    model.loss_type = "ForCausalLM"
    return model, text()


def gemma3():
    sizes = DECODER | {"head_dim": 64, "sliding_window": 128}
    return made("Gemma3ForCausalLM", **sizes), text()


def deberta():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 128}
    sizes = BODY | WORDS | {"pooler_hidden_size": BODY["hidden_size"]}
    return made("DebertaV2ForSequenceClassification", **sizes, **relative), padded()


def swin():
    sizes = {"embed_dim": 96, "depths": [2, 2], "num_heads": [3, 6]}
    return made("SwinForImageClassification", **sizes), images(2, 224)


def bart():
    sizes = two_stacks(2, 6, 1024) | WORDS | {"d_model": 384, "use_cache": False}
    return made("BartForConditionalGeneration", **sizes), padded([64])


def clip():
    tower = BODY | {"num_hidden_layers": 2}
    words = tower | WORDS | {"bos_token_id": 0, "eos_token_id": 2}
    model = made("CLIPModel", text_config=words, vision_config=tower)
    tokens = torch.randint(3, WORDS["vocab_size"], (12, 77))
    pixels = images(12, 224)["pixel_values"]
    return model, {"input_ids": tokens, "pixel_values": pixels, "return_loss": True}


def wav2vec2():
    sizes = BODY | {"conv_dim": [128] * 7, "apply_spec_augment": False}
    batch = {"input_values": torch.randn(4, 32000), "labels": torch.randint(CLASSES, (4,))}
    return made("Wav2Vec2ForSequenceClassification", **sizes), batch


def olmoe():
    sizes = DECODER | {"intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 4}
    return made("OlmoeForCausalLM", **sizes, eos_token_id=0), text()


def convnext():
    sizes = {"depths": [1, 1, 2, 1], "hidden_sizes": [64, 128, 256, 512]}
    return made("ConvNextForImageClassification", **sizes), images(8, 160)


def regnet():
    sizes = {"depths": [1, 1, 3, 2], "hidden_sizes": [48, 104, 208, 440], "groups_width": 8}
    return made("RegNetForImageClassification", **sizes), images(8, 160)


def build(name):
    """The model, and its loss as a function of nothing."""
    torch.manual_seed(0)
    model, batch = globals()[name]()
    model.train()
    return model, lambda: model(**batch).loss
