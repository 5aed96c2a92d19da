"""Chooses the next tokens from the logits, in the graph. The settings are inputs, so changing them compiles nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nox import functional as F
from nox import symbolic as S
from nox.functional.support import builder
from nox.graph import scope
from nox.graph.control import If
from nox.graph.graph import Graph
from nox.graph.tensor import Tensor
from nox.symbolic import Dim


@dataclass(frozen=True)
class Sampler:
    """The steps and their order are those of transformers' logits processors."""

    bias: Tensor  # minus infinity for a token that is suppressed
    repetition_penalty: Tensor
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor
    candidates: Dim  # how many of the best tokens are ranked, 0 for no ranking, and -1 for the best alone

    @classmethod
    def declare(cls, graph: Graph, vocabulary: int) -> Sampler:
        bias = graph.add_input(Tensor("bias", (vocabulary,)))
        penalty, temperature, top_p, min_p = graph.add_input(Tensor("settings", (4,))).unbind()
        given = graph.add_input(Tensor("candidates", (), "int64")).clamp(-1, vocabulary)
        # The host reads it once, and not in each step, so that a step is one run of launches.
        candidates = builder().read_dim(scope.current().value_of(given), (-1, vocabulary), "candidates")
        return cls(bias, penalty, temperature, top_p, min_p, candidates)

    def choose(self, logits: Tensor, seen: Tensor, uniform: Tensor) -> Tensor:
        """A token for each row. `uniform` has a number in [0, 1) for each."""
        penalised = F.where(logits < 0, logits * self.repetition_penalty, logits / self.repetition_penalty)
        scores = F.where(seen, penalised, logits) + self.bias

        def among_all() -> Tensor:
            return _draw(self._weights(scores, scores.amax(-1, keepdim=True)), uniform, self.min_p)

        def among_best() -> Tensor:
            best, tokens = scores.topk(S.maximum(self.candidates, 1))
            weights = self._weights(best, best[:, :1]).cast("float64")
            sums = weights.cumsum(-1)
            is_kept = sums - weights < sums[:, -1:] * self.top_p.cast("float64")
            is_kept = is_kept | (F.arange(best.dims[-1]) == 0)
            return tokens.gather(-1, _draw(F.where(is_kept, weights, 0), uniform, self.min_p)[:, None])[:, 0]

        is_greedy, is_ranked = S.lt(self.candidates, 0), S.lt(0, self.candidates)
        return _either(is_greedy, lambda: scores.argmax(-1), lambda: _either(is_ranked, among_best, among_all))

    def _weights(self, scores: Tensor, peak: Tensor) -> Tensor:
        """The probabilities, scaled so that the greatest is 1."""
        return ((scores - peak) / self.temperature).exp()


def _draw(weights: Tensor, uniform: Tensor, least: Tensor) -> Tensor:
    """The place at which the running sum of the weights first exceeds its share `uniform`."""
    sums = F.where(weights >= least, weights, 0).cast("float64").cumsum(-1)
    return (sums <= sums[:, -1:] * uniform[:, None]).sum(-1).clamp_max(weights.dims[-1] - 1)


def _either(condition: Dim, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
    branch = If(condition)
    for opened, build in ((branch.then, then), (branch.else_, otherwise)):
        with opened() as graph:
            graph.add_output(build())
    return branch.outputs[0]
