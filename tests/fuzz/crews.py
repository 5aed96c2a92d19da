"""The workers of `--ranks`: a team that is replaced once it has lost a member, or has served for long."""

from collections import Counter

from tests.fuzz.case import Unfit
from tests.fuzz.workers import Died

_CASES_IN_A_LIFE = 300  # a loaded library is never unloaded


class Crew:
    def __init__(self, ranks, environment, patience_seconds):
        self._settings, self._team = (ranks, patience_seconds / 2, patience_seconds, environment), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._team:
            self._team.__exit__()
        self._team = None

    def call(self, function, *arguments, **options):
        """On rank 0 alone. Its history then differs from the others', which must not change what it compiles."""
        try:
            return self._started().workers[0].call(function, *arguments, **options)
        except Died:
            self.__exit__()
            raise

    def tally(self, case, backend):
        """What is wrong on the first rank that does not just miss the others, or None; and the counts of rank 0."""
        outcomes = self._started().outcomes("tests.fuzz.meshes.tally", case, backend)
        if unfit := next((each for each in outcomes if isinstance(each, Unfit)), None):
            raise unfit
        outcomes = [(str(each), Counter()) if isinstance(each, BaseException) else each for each in outcomes]
        messages = [f"{message}\non rank {rank}" for rank, (message, _) in enumerate(outcomes) if message]
        self._cases += 1
        if self._cases >= _CASES_IN_A_LIFE or any(_has_broken_up(message) for message in messages):
            self.__exit__()
        first = min(messages, key=lambda text: "(on rank" in text or "lost the other" in text, default=None)
        return first, outcomes[0][1]

    def _started(self):
        from tests.sharding.team import Team  # which imports torch

        if not self._team:
            self._team, self._cases = Team(*self._settings), 0
        return self._team


def _has_broken_up(message):
    return message.startswith(("crash", "hang", "RuntimeError")) or "lost the other" in message
