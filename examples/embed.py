"""Embeds sentences with MiniLM as one ragged batch, so no time or memory goes to padding.

    python examples/embed.py "A first sentence." "And a second, longer one."

It needs `transformers`, and downloads the model (90 MB) on first use.
"""

import sys

import sympy
import transformers

import nox

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST_SENTENCE = 256  # in tokens
SENTENCES = [
    "A cat sleeps on the sofa.",
    "The kitten is taking a nap on the couch, and nothing will wake it before dinner.",
    "Interest rates rose again.",
    "The central bank has made borrowing dearer for the third time this year.",
]


def linear(x, layer):
    return nox.linear(x, layer.weight, layer.bias)


def norm(x, layer):
    return nox.layer_norm(x, layer.normalized_shape, layer.weight, layer.bias, layer.eps)


def encoder(bert, most_tokens=4096, most_sentences=256):
    """The graph of a `BertModel` with mean pooling. The bound on tokens is for a whole batch, and sizes the arena."""
    tokens, sentences = sympy.symbols("tokens sentences")
    with nox.Graph("encoder", domain={tokens: (0, most_tokens), sentences: (0, most_sentences)}) as graph:
        ids = nox.Tensor("ids", (tokens,), "int64")
        offsets = nox.Tensor("offsets", (sentences + 1,), "int64")

        tables = bert.embeddings
        x = nox.embedding(ids, tables.word_embeddings.weight) + tables.token_type_embeddings.weight[0]
        x = x + nox.embedding(nox.segment_positions(offsets, tokens), tables.position_embeddings.weight)
        x = norm(x, tables.LayerNorm)

        for layer in bert.encoder.layer:  # only attention needs to know where a sentence ends
            heads, mixer = layer.attention.self, layer.attention.output
            parts = (linear(x, each) for each in (heads.query, heads.key, heads.value))
            q, k, v = (part.unflatten(1, (bert.config.num_attention_heads, -1)) for part in parts)
            mixed = nox.segment_attention(q, k, v, offsets).flatten(1)
            x = norm(x + linear(mixed, mixer.dense), mixer.LayerNorm)
            hidden = nox.gelu(linear(x, layer.intermediate.dense))
            x = norm(x + linear(hidden, layer.output.dense), layer.output.LayerNorm)

        graph.add_output(nox.normalize(nox.segment_reduce(x, offsets, "mean")), name="embeddings")
    return graph


def main(sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    module = nox.compile(encoder(transformers.BertModel.from_pretrained(MODEL)))

    ids, offsets = nox.pack_sequences(tokenizer(sentences, truncation=True, max_length=LONGEST_SENTENCE)["input_ids"])
    embeddings = module(ids=ids, offsets=offsets)["embeddings"]

    print(f"{len(ids)} tokens, where padding would make {len(sentences) * offsets.diff().max()}. Cosine similarities:")
    for sentence, row in zip(sentences, embeddings @ embeddings.T):
        print(*(f"{similarity:5.2f}" for similarity in row), "", sentence)


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
