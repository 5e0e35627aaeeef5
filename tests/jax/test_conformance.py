import anybatch as ab
from tests.conformance import Conformance
from tests.support import need

jax = need("jax")
grain = need("grain")


class Jax(Conformance):
    framework = "jax"
    workers = (0,)
    narrowed = {"int64": "int32", "float64": "float32"}  # noqa: RUF012


class TestGrain(Jax):
    def batches(self, samples, *, batch_size, workers, **options):
        return ab.jax.batch(grain.MapDataset.source(samples), batch_size, num_workers=workers, **options)


class TestStockGrainBatch(Jax):
    def array(self, values):
        return jax.numpy.asarray(values)

    def batches(self, samples, *, batch_size, workers, **options):
        collate = ab.Collate(framework="jax", **options)
        return grain.MapDataset.source(samples).batch(batch_size, batch_fn=collate)
