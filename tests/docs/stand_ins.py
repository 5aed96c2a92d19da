"""Tiny versions of the files that the docs take a reader to have. Each has the interface of the real thing."""

import numpy as np
import onnx
from onnx.numpy_helper import from_array

ENCODER = """
encoder (int64[batch, seq] input_ids, int64[batch, seq] attention_mask) => (float[batch, seq, 16] last_hidden_state) {
    last = Constant <value_ints = [2]> ()
    rows = Gather(table, input_ids)
    mask = Cast <to = 1> (attention_mask)
    column = Unsqueeze(mask, last)
    last_hidden_state = Mul(rows, column)
}"""

MINILM = """
minilm (int64[batch_size, sequence_length] input_ids, int64[batch_size, sequence_length] attention_mask,
        int64[batch_size, sequence_length] token_type_ids)
       => (float[batch_size, sequence_length, 384] last_hidden_state) {
    masked = Mul(input_ids, attention_mask)
    ids = Add(masked, token_type_ids)
    size = Constant <value_int = 100> ()
    known = Mod(ids, size)
    rows = Gather(table, known)
    repeats = Constant <value_ints = [1, 1, 24]> ()
    last_hidden_state = Tile(rows, repeats)
}"""

CLASSIFIER = """
classifier (float[batch, 1, 4, 4] image) => (float[batch, 16] logits) {
    pixels = Flatten(image)
    logits = MatMul(pixels, weight)
}"""

VOICE_DETECTOR = """
vad (float[?, ?] input, float[2, ?, 128] state, int64 sr) => (float[?, 1] output, float[2, ?, 128] stateN) {
    last = Constant <value_ints = [1]> ()
    rate = Cast <to = 1> (sr)
    energy = ReduceL2(input, last)
    output = Div(energy, rate)
    stateN = Add(state, output)
}"""


def decoder():
    caches = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    pasts = "".join(f', float[batch_size, 1, past_sequence_length, 1] "past_key_values.{c}"' for c in caches)
    presents = "".join(f', float[batch_size, 1, ?, 1] "present.{c}"' for c in caches)
    appends = "\n".join(f'"present.{c}" = Concat <axis = 2> ("past_key_values.{c}", new)' for c in caches)
    return f"""
    decoder (int64[batch_size, sequence_length] input_ids, int64[batch_size, total_sequence_length] attention_mask
             {pasts}) => (float[batch_size, sequence_length, 16] logits {presents}) {{
        axes = Constant <value_ints = [1, 3]> ()
        numbers = Cast <to = 1> (input_ids)
        new = Unsqueeze(numbers, axes)
        logits = Gather(table, input_ids)
        {appends}
    }}"""


MODELS = {
    "model": ENCODER,
    "encoder": ENCODER,
    "minilm": MINILM,
    "classifier": CLASSIFIER,
    "silero_vad": VOICE_DETECTOR,
    "decoder": decoder(),
}


def write():
    """Into the current folder."""
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((rows, 16), np.float32) for name, rows in [("table", 100), ("weight", 16)]}
    for stem, text in MODELS.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
        model.graph.initializer.extend(from_array(array, name) for name, array in weights.items() if name in text)
        onnx.save(model, f"{stem}.onnx")
    ids, mask = np.arange(6).reshape(2, 3), np.ones((2, 3), np.int64)
    np.save("ids.npy", ids)
    np.save("mask.npy", mask)
    np.savez("inputs.npz", input_ids=ids, attention_mask=mask)
    np.savez("images.npz", image=random.random((4, 1, 4, 4), np.float32))


LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_language_model():
    """A folder of that name takes the place of the download."""
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(LANGUAGE_MODEL)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).save_pretrained(LANGUAGE_MODEL)
