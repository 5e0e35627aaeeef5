import paddle

import anybatch as ab
from tests.conformance import Conformance


class OnPaddle(Conformance):
    framework = "paddle"
    lacks = ("uint16",)
    slow_workers = True


class TestOurLoader(OnPaddle):
    slow_workers = False

    def batches(self, samples, *, batch_size, workers, **options):
        return ab.paddle.DataLoader(samples, batch_size=batch_size, num_workers=workers, **options)


class TestStockLoader(OnPaddle):
    keeps_tuples = False

    def array(self, values):
        return paddle.to_tensor(values)

    def batches(self, samples, *, batch_size, workers, **options):
        collate = ab.Collate(**options)
        return paddle.io.DataLoader(samples, batch_size=batch_size, num_workers=workers, collate_fn=collate)


class TestCollator(OnPaddle):
    workers = (0,)

    def array(self, values):
        return paddle.to_tensor(values)

    def batches(self, samples, *, batch_size, workers, **options):
        collate = ab.Collate(framework="paddle", **options)
        return [collate(samples[at : at + batch_size]) for at in range(0, len(samples), batch_size)]
