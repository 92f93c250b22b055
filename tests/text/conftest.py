import pytest

from tests.text.formats import Vocabulary, save_tagged_tokenizer


@pytest.fixture(scope="session")
def spelling(tiny):
    """It spells every tag out."""
    return Vocabulary(tiny)


@pytest.fixture(scope="session")
def tokens(tiny, tmp_path_factory):
    """Its tags are special tokens."""
    return Vocabulary(save_tagged_tokenizer(tiny, tmp_path_factory.mktemp("tags")))


@pytest.fixture(params=["spelling", "tokens"])
def vocabulary(request):
    return request.getfixturevalue(request.param)
