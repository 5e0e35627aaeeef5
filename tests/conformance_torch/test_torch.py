import anybatch as ab
from tests.conformance import Conformance
from tests.support import need

torch = need("torch")


def drain(loader):
    iterator = iter(loader)
    try:
        return list(iterator)
    finally:
        # After an error the iterator is in a reference cycle, and collecting that closes its pipes too early.
        if loader.num_workers:
            iterator._shutdown_workers()


class TestOurLoader(Conformance):
    framework = "torch"

    def batches(self, samples, *, batch_size, workers, **options):
        options |= {"num_workers": workers, "timeout": 30 * bool(workers)}
        return drain(ab.torch.DataLoader(samples, batch_size, **options))


class TestStockLoader(Conformance):
    framework = "torch"

    def array(self, values):
        return torch.from_numpy(values)

    def batches(self, samples, *, batch_size, workers, **options):
        collate = ab.Collate(framework="torch", **options)
        options = {"collate_fn": collate, "num_workers": workers, "timeout": 30 * bool(workers)}
        return drain(torch.utils.data.DataLoader(samples, batch_size, **options))
