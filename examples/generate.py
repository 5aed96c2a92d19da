"""Text generation with any GPT-2 checkpoint, as one compiled module.

The prompt's pass, the decoding loop, the key-value cache, sampling and the stop at the end token are all in the graph,
so one call gives all the tokens. It needs `transformers`, and downloads the checkpoint.

    python examples/generate.py "The compiler said" --tokens 40 --top-k 40 --seed 1
"""

import argparse
import time

import sympy
import transformers

import nox

ACTIVATIONS = {"gelu_new": lambda x: nox.gelu(x, "tanh"), "gelu": nox.gelu, "relu": nox.relu}


class Decoder:
    """GPT-2 in nox's factories. Make it inside a graph; however often it is then called, its weights exist once."""

    def __init__(self, model):
        self.config = model.config
        self.weights = {name: nox.constant(data) for name, data in model.transformer.named_parameters()}
        tied = model.lm_head.weight is model.transformer.wte.weight
        self.head = self.weights["wte.weight"] if tied else nox.constant(model.lm_head.weight)

    def __call__(self, tokens, cache=None):
        """The hidden rows of new tokens, and the longer cache: each layer's keys and values as [heads, past, depth].

        The prompt comes with no cache, and after it one token at a time.
        """
        # Past the last position the cache is full too, and its error is the clearer one.
        past = sympy.Min(cache[0].shape[1], self.config.n_positions - 1) if cache else 0
        positions = nox.arange(tokens.shape[0]) + past
        x = nox.embedding(tokens, self.weights["wte.weight"]) + nox.embedding(positions, self.weights["wpe.weight"])
        longer = []
        for i in range(self.config.n_layer):
            q, k, v = self.heads(self.norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
            if cache:  # nox appends in place, so these copy nothing
                k, v = nox.cat([cache[2 * i], k], 1), nox.cat([cache[2 * i + 1], v], 1)
            longer += [k, v]
            scale = q.shape[-1] ** -0.5 if self.config.scale_attn_weights else 1.0
            scale /= i + 1 if self.config.scale_attn_by_inverse_layer_idx else 1
            mixed = nox.scaled_dot_product_attention(q, k, v, is_causal=not cache, scale=scale)
            x = x + self.linear(mixed.transpose(0, 1).flatten(1), f"h.{i}.attn.c_proj")
            wide = self.linear(self.norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            x = x + self.linear(ACTIVATIONS[self.config.activation_function](wide), f"h.{i}.mlp.c_proj")
        return x, longer

    def logits(self, x):
        return nox.linear(self.norm(x, "ln_f"), self.head)

    def heads(self, x, name):
        """Q, K and V as three matmuls, so that each writes its result where it is needed."""
        parts = zip(self.weights[f"{name}.weight"].chunk(3, 1), self.weights[f"{name}.bias"].chunk(3))
        return [(x @ weight + bias).unflatten(1, (self.config.n_head, -1)).transpose(0, 1) for weight, bias in parts]

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x, name):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return nox.layer_norm(x, weight.shape, weight, bias, self.config.layer_norm_epsilon)


def generation_graph(model, top_k=1, temperature=1.0, seed=0):
    """From the token ids `prompt` and a `count`, to at most that many new `tokens`. None follows an end token."""
    context, end = model.config.n_positions, model.config.eos_token_id
    end = -1 if end is None else end

    def next_token(hidden):
        logits = decoder.logits(hidden[-1:])[0]
        if top_k == 1:
            return logits.argmax(0, keepdim=True)
        best, candidates = logits.topk(top_k)
        noise = -(-nox.rand(top_k, seed=seed).log()).log()  # the largest sum with Gumbel noise is a draw from softmax
        return candidates[(best / temperature + noise).argmax(0, keepdim=True)]

    with nox.Graph("generate", domain={"length": (1, context)}) as graph:
        prompt = graph.add_input(nox.Tensor("prompt", (sympy.Symbol("length"),), nox.DataType.INT64))
        count = graph.add_input(nox.Tensor("count", (), nox.DataType.INT64))
        decoder = Decoder(model)
        hidden, cache = decoder(prompt)
        first = next_token(hidden)

        loop = nox.Loop(count - 1, "decode", cond=first != end)
        loop.init_inputs = [first, *cache]
        for carry in range(1, 1 + len(cache)):
            loop.grow(carry, 1, up_to=context)
        with loop, loop.body() as body:
            token, *cache = body.inputs
            hidden, cache = decoder(token, cache)
            token = next_token(hidden)
            rest = loop.collect(token, max_length=context)
            loop.continue_if(token != end)
            for following in (token, *cache):
                body.add_output(following)
        graph.add_output(nox.cat([first, rest.flatten()])[: count.clamp(min=0)], "tokens")
    return graph


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--top-k", type=int, default=1, help="sample among so many tokens; 1 is greedy")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quantize", metavar="SCHEME", help="a scheme of nox.quantize, such as int8 or int4")
    args = parser.parse_args()

    config = transformers.AutoConfig.from_pretrained(args.model)
    if config.model_type != "gpt2" or config.activation_function not in ACTIVATIONS:
        parser.error(f"{args.model} is no GPT-2 with one of the activations {list(ACTIVATIONS)}")
    if args.tokens < 1 or not 1 <= args.top_k <= config.vocab_size or not args.temperature > 0:
        parser.error(f"--tokens and --temperature must be positive, and --top-k from 1 to {config.vocab_size}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt or tokenizer.bos_token, return_tensors="pt").input_ids[0]
    if len(prompt) + args.tokens - 1 > config.n_positions:
        parser.error(f"{len(prompt)} tokens of prompt and {args.tokens} more exceed the model's {config.n_positions}")

    model = transformers.GPT2LMHeadModel.from_pretrained(args.model).float()
    graph = generation_graph(model, args.top_k, args.temperature, args.seed)
    module = nox.compile(nox.quantize(graph, args.quantize) if args.quantize else graph)
    start = time.perf_counter()
    tokens = module(prompt, args.tokens)["tokens"]
    seconds = time.perf_counter() - start
    print(args.prompt + tokenizer.decode(tokens, skip_special_tokens=True))
    print(f"\n{len(tokens)} tokens in {seconds:.2f} s, in an arena of {module.plan.arena_bytes['cpu'] / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
