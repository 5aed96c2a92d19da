"""The fine-tuning examples, on tiny models with random weights."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

# `make gpu-check` collects this file on machines that lack these.
tokenizers, transformers, peft = map(pytest.importorskip, ("tokenizers", "transformers", "peft"))

EXAMPLES = Path(__file__).parents[1] / "examples"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
CHAT = "{% for message in messages %}{{ message.content }} {% endfor %}:"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the example's variables and the loss of each epoch. The model is saved in the folder "out"."""

    def run(name, make_model, *options):
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="<unk>"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=["<pad>", "<unk>", "</s>"], show_progress=False)
        core.train([str(EXAMPLES / name)], trainer)
        special = {"pad_token": "<pad>", "eos_token": "</s>"}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT, **special)
        for part in (tokenizer, make_model(vocab_size=len(tokenizer), **SIZES)):
            part.save_pretrained("start")
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [name, "--model=start", "--save=out", *options])
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = capsys.readouterr()
        assert f"{variables['steps']}/{variables['steps']}" in printed.err  # the progress bar
        assert len({batch["input_ids"].shape for batch in variables["batches"]}) > 1
        return variables, [float(loss) for loss in re.findall(r"epoch \d+: loss (.+)", printed.out)]

    monkeypatch.chdir(tmp_path)
    return run


def test_the_saved_classifier_has_learnt_its_messages(run):
    def bert(**sizes):
        return transformers.BertModel(transformers.BertConfig(**sizes))

    example, losses = run("finetune_classifier.py", bert, "--epochs=10", "--lr=1e-2")
    assert len(losses) == 10 and losses[-1] < losses[0] / 5
    saved = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    batch = example["collate"](example["data"])
    assert saved(**batch).logits.argmax(1).equal(batch["labels"])


def test_the_saved_adapter_has_the_loss_that_was_shown(run):
    def llama(**sizes):
        config = transformers.LlamaConfig(**sizes, num_key_value_heads=1, initializer_range=0.3, pad_token_id=0)
        return transformers.LlamaForCausalLM(config)

    example, losses = run("finetune_lora.py", llama, "--epochs=10", "--lr=3e-2")
    assert len(losses) == 10 and losses[-1] < losses[0] * 0.6
    saved = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("start"), "out")
    with torch.no_grad():
        assert saved(**example["collate"](example["data"])).loss.item() == pytest.approx(losses[-1], rel=0.1)
