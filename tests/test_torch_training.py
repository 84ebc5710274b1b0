"""The `torch.compile` back end inside other people's training loops gives eager's losses."""

import copy
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers


@pytest.mark.slow
def test_distributed_data_parallel_under_torchrun():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *meeting, Path(__file__).with_name("ddp_job.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    ranks = dict(re.findall(r"rank (\d) agrees in (\d+) graphs", done.stdout))
    assert set(ranks) == {"0", "1"} and all(int(graphs) > 1 for graphs in ranks.values())


@pytest.mark.filterwarnings("error:backlit")
def test_hugging_faces_trainer(tmp_path, caplog):
    torch.compiler.reset()
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "dim": 16, "hidden_dim": 24, "n_layers": 1, "n_heads": 2}
    rates = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0)
    config = transformers.DistilBertConfig(**sizes, **rates, initializer_range=0.2)
    model = transformers.DistilBertForSequenceClassification(config)
    examples = [
        {"input_ids": row, "attention_mask": (torch.arange(9) < 4 + at % 5).long(), "label": at % 2}
        for at, row in enumerate(torch.randint(50, (12, 9)))
    ]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            num_train_epochs=2,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        trainer.save_model()
        return [each["loss"] for each in trainer.state.log_history if "loss" in each]

    expected = train(copy.deepcopy(model))
    model.compile(backend="backlit")
    with caplog.at_level(logging.DEBUG, "backlit"):
        losses = train(model)
    assert len(losses) == 6 and losses == pytest.approx(expected, rel=1e-4)
    assert "(backward" in caplog.text
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path).state_dict(), model.state_dict()
    )
