"""Small datasets, and the ways in which they go wrong."""

import numpy as np
import paddle


class Rows(paddle.io.Dataset):
    """Sample `i` has `i % 5 + 1` rows that hold `i`. Reading `broken` raises `error`."""

    def __init__(self, count=12, broken=None, error=None):
        self.count, self.broken, self.error = count, broken, error or KeyError("no such file")

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.broken:
            raise self.error
        return {"x": np.full((index % 5 + 1, 2), index, "float32"), "id": index}


class Stream(paddle.io.IterableDataset):
    """The samples of `Rows`. With workers, the first takes a quarter of them and the second the rest."""

    def __init__(self, *args, **kwargs):
        self.rows = Rows(*args, **kwargs)

    def __iter__(self):
        info = paddle.io.get_worker_info()
        for index in range(len(self.rows)):
            if info is None or (index % 4 > 0) == info.id:
                yield self.rows[index]


def ids(batches):
    return [batch["id"].tolist() for batch in batches]
