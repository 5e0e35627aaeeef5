import anybatch as ab
from tests.doctor.support import having, mended, only
from tests.support import need

jnp = need("jax.numpy")


def test_grey_is_repeated_to_three_channels():
    dataset = having(4, {"image": jnp.zeros((3, 9, 9))}, {1: {"image": jnp.ones((1, 9, 9))}})
    image = mended(only(ab.doctor(dataset), "channels"), dataset)[1]["image"]
    assert (image.shape, image.min()) == ((3, 9, 9), 1)
