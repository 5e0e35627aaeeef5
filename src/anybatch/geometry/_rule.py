"""A `Resize` that release 0.1.0 pickled names `SizeLimits` as `Rule` in this module. Nothing else imports it."""

from anybatch.geometry._size_limits import SizeLimits

Rule = SizeLimits
