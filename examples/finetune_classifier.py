"""Fine-tunes MiniLM to route a shop's messages, with one compiled step for every shape of batch.

    python examples/finetune_classifier.py --save router

It needs `transformers` (the extra `finetune`), and downloads the model (90 MB) on first use.
"""

import argparse

import torch
import transformers
from tqdm import tqdm

import nox.training

TEMPLATES = {
    "billing": [
        "I was charged twice for the {}.",
        "Please send me an invoice for my {}.",
        "The {} cost more at the checkout than on your page.",
        "You took the money for a {} that I had cancelled, and I want it back.",
        "Can I pay for the {} in instalments?",
    ],
    "delivery": [
        "Where is my {}?",
        "The courier left the {} at the wrong house.",
        "I ordered a {} three weeks ago, and the tracking page still says that it is in your warehouse.",
        "Can you ship the {} by Friday?",
        "Nobody was at home when the {} arrived.",
    ],
    "repair": [
        "My {} is broken.",
        "The {} makes a strange noise and then stops.",
        "After two days of careful use there is a long crack in the side of the {}.",
        "Can you fix a {} that will not switch on?",
        "Smoke came out of the {}.",
    ],
}
PRODUCTS = ["kettle", "lamp", "laptop", "washing machine", "radio", "pair of headphones", "drill", "fan"]
UNSEEN = ["My card was debited the wrong amount.", "The parcel has not arrived.", "The screen flickers and goes dark."]
BATCH, LONGEST = 16, 64  # the most messages in a batch, and tokens in a message

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--lr", type=float, default=2e-4, help="the highest learning rate")
parser.add_argument("--save", metavar="FOLDER", help="where to write the trained model")
args = parser.parse_args()
if min(args.epochs, args.lr) <= 0:
    parser.error("--epochs and --lr must be positive")

torch.manual_seed(0)
topics = dict(enumerate(TEMPLATES))
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, id2label=topics).train()


def encode(texts):
    """Pads only to the longest of these texts, so the length changes from batch to batch."""
    options = {"padding": True, "truncation": True, "max_length": LONGEST, "return_token_type_ids": False}
    return dict(tokenizer(list(texts), **options, return_tensors="pt"))


def collate(pairs):
    texts, labels = zip(*pairs)
    return encode(texts) | {"labels": torch.tensor(labels)}


data = [(text.format(x), label) for label, topic in topics.items() for text in TEMPLATES[topic] for x in PRODUCTS]
batches = torch.utils.data.DataLoader(data, BATCH, shuffle=True, collate_fn=collate)
steps = args.epochs * len(batches)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
scheduler = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

step = nox.training.compile(
    model,
    optimizer,
    collate(data[:2]),
    shapes={"input_ids": ["batch", "length"], "attention_mask": ["batch", "length"], "labels": ["batch"]},
    domain={"batch": (1, BATCH), "length": (2, LONGEST)},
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

step.write_back()  # until now, the model had its old weights
with torch.no_grad():
    for text, label in zip(UNSEEN, model.eval()(**encode(UNSEEN)).logits.argmax(1).tolist()):
        print(f"{topics[label]:>8}: {text}")
if args.save:
    model.save_pretrained(args.save)
    tokenizer.save_pretrained(args.save)
