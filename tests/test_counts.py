"""The counts that `bench.cubins` checks, on stand-ins with few enough weights for a quick test."""

import pytest

from bench import counts, cubins, gpu_training, transformer_graphs

pytest.importorskip("transformers")


def test_bert_keeps_the_processors_busy_at_one_sentence_and_calls_no_library():
    program = counts.program_of(transformer_graphs.bert(vocab_size=64, intermediate_size=2304), "float16")
    facts = cubins.counted(program, {"batch": 1, "seq": 128})
    assert list(cubins.shortfalls("bert_base", facts, cubins.MOST_PER_LAYER)) == []


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_llama_keeps_the_processors_busy_in_decoding(quantize):
    graph = transformer_graphs.llama(quantize, hidden_size=512, head_dim=16, intermediate_size=256, vocab_size=1001)
    program = counts.program_of(graph, "float16")
    for tokens in (128, transformer_graphs.CONTEXT):
        point = transformer_graphs.decoding_at(tokens)
        assert len(counts.programs(program, point)) == 2 * 5 + 1
        assert list(cubins.shortfalls("llama_1b", cubins.counted(program, point), cubins.MOST_PER_DECODING_LAYER)) == []


@pytest.mark.slow
def test_a_training_step_of_bert_calls_no_library():
    workload = gpu_training.cases(tiny=True)["train_minilm"]
    program = counts.step_of(workload)
    assert counts.library_calls(program, dict(zip(workload.domain, workload.sizes[0]))) == 0


def test_each_count_that_misses_its_target_is_reported():
    facts = {"launches_per_layer": 7, "library_calls": 21, "fewest_programs": 98}
    assert [len(list(cubins.shortfalls(name, facts, 6))) for name in ("llama_1b", "resnet50", "minilm")] == [3, 2, 1]
