from tests.support import need

need("torch")
