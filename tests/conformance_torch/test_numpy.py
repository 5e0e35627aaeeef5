import anybatch as ab
from tests.conformance import Conformance


class TestCollator(Conformance):
    framework = "numpy"
    workers = (0,)

    def batches(self, samples, *, batch_size, workers, **options):
        collate = ab.Collate(**options)
        return [collate(samples[at : at + batch_size]) for at in range(0, len(samples), batch_size)]
