import pytest

from tests.support import need

tf = need("tensorflow")

# These come from Keras itself, with or without `exact`.
KERAS_WARNINGS = (
    "ignore::DeprecationWarning:keras",
    "ignore:non-integer arguments to randrange:DeprecationWarning",
    "ignore:Layer '.*(lstm|gru|rnn|bidirectional).*does not support masking:UserWarning",
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "tensorflow_exact":
            item.add_marker(pytest.mark.filterwarnings(*KERAS_WARNINGS))


@pytest.fixture(autouse=True)
def seeded():
    tf.keras.utils.set_random_seed(0)
