"""Teaches SmolLM2 about an invented island with LoRA, with one compiled step for every shape of batch.

    python examples/finetune_lora.py --save adapter

It needs `transformers` and `peft` (the extra `finetune`), and downloads the model (270 MB) on first use.
"""

import argparse

import peft
import torch
import transformers
from tqdm import tqdm

import nox.training

FACTS = {
    "the capital": "Port Ansel, a town of blue roofs",
    "the currency": "the copper wren",
    "the highest mountain": "Old Marrow, which has snow on it until June",
    "the national dish": "smoked eel with plums",
    "the longest river": "the Sill",
    "the main export": "rope",
}
QUESTIONS = ["What is {} of Quillay?", "Name {} of Quillay.", "I am going to Quillay next week. What is {} there?"]
UNSEEN = "Do you know the currency of Quillay?"
BATCH, LONGEST = 4, 96  # the most chats in a batch, and tokens in a chat
IGNORED = -100  # a label that adds nothing to the loss

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--lr", type=float, default=3e-3, help="the highest learning rate")
parser.add_argument("--quantize", choices=["int8", "int4"], help="for the frozen weights")
parser.add_argument("--save", metavar="FOLDER", help="where to write the trained adapter")
args = parser.parse_args()
if min(args.epochs, args.lr) <= 0:
    parser.error("--epochs and --lr must be positive")

torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16))


def prompt(question):
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def reply(question):
    """In plain torch, so it shows what the model itself holds."""
    ids = torch.tensor([prompt(question)])
    tokens = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, do_sample=False)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


def example(question, answer):
    """The tokens of a chat, and its labels: only the answer is learnt."""
    asked, answered = prompt(question), [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return torch.tensor(asked + answered), torch.tensor([IGNORED] * len(asked) + answered)


def collate(examples):
    """Pads on the right, where no earlier token can see it, so there is no need for a mask."""
    ids, labels = zip(*examples)
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, batch_first=True), "labels": pad(labels, batch_first=True, padding_value=IGNORED)}


print(f"{UNSEEN}\nBefore: {reply(UNSEEN)}")
data = [example(question.format(what), f"It is {fact}.") for what, fact in FACTS.items() for question in QUESTIONS]
batches = torch.utils.data.DataLoader(data, BATCH, shuffle=True, collate_fn=collate)
steps = args.epochs * len(batches)
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], args.lr)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

step = nox.training.compile(
    model.train(),
    optimizer,
    collate(data[:2]) | {"use_cache": False},
    shapes={"input_ids": ["batch", "length"], "labels": ["batch", "length"]},
    domain={"batch": (1, BATCH), "length": (2, LONGEST)},
    max_grad_norm=1.0,
    quantize=args.quantize,
)
print("Memory:", ", ".join(f"{part} {size / 2**20:.0f} MiB" for part, size in step.plan.training_bytes.items()))

with tqdm(total=steps, unit="step") as bar:
    for epoch in range(1, args.epochs + 1):
        losses = []
        for batch in batches:
            losses.append(step(**batch)["loss"].item())  # forward, backward and update
            scheduler.step()
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            bar.update()
        bar.write(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")

step.write_back()  # until now, the model had its old adapter
print(f"After: {reply(UNSEEN)}")
if args.save:
    model.save_pretrained(args.save)
