"""`predict` for PyTorch: running a model over a dataset, with the results of batch size 1.

`anybatch._exact.prediction` reads the samples, plans batches and keeps the report. This package supplies the parts
that depend on PyTorch. In the order that a sample meets them:

    _run          the public function
    _tokenized    takes the batch axis out of what a tokenizer or processor returns
    _arguments    which fields of a sample the model gets
    _items        converts those fields to tensors
    _subclasses   tensors that carry more than their values, and so run alone
    _runner       runs one buffer of samples, and asks `_forecast` whether a batch beats plain calls
    _adapter      calls the model, on one sample or on a padded batch through `exact`
    _detection    the same for torchvision's detectors, which pad inside the model
    _axes         takes the batch axis out of each result
    _fixes        adds advice to the model's own errors

`exact` tracks the batch axis through the model. For samples that run alone, the first of each kind goes through
`exact` as a batch of one, and so does any sample whose output has a new form. Where `exact` cannot track the axis, the
model also runs on two copies of one sample, and the batch axis is the one that grows from 1 to 2.
"""

from anybatch.torch._predict._adapter import device_of
from anybatch.torch._predict._arguments import ArgumentReader
from anybatch.torch._predict._detection import as_image, is_detector
from anybatch.torch._predict._run import predict

__all__ = ["ArgumentReader", "as_image", "device_of", "is_detector", "predict"]
