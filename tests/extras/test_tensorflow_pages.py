"""The snippets of the docs that need TensorFlow."""

import pytest

from tests.docs import pages


@pytest.mark.parametrize("page", pages.needing("tensorflow"), ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page, tmp_path):
    pages.run(page, tmp_path, having="tensorflow")
