"""The doctor for PaddleSeg's and PaddleDetection's configs, and the function `anybatch.doctor` itself.

A config names a training and a validation dataset, which we call its splits. Each is built with the toolkit's own
classes and scanned by `anybatch._doctor`. The findings then name the config's lines, and their fixes are YAML:

    _entry          `doctor`: checks the options, and tells a config from any other input
    _examine        from a config's file to one report on all of its splits
    _yaml           reads the file and its bases (`_base_`, `_inherited_`, `_BASE_`), merged by the toolkit's rules
    _toolkit        imports the toolkit: the one that is loaded, else a checkout in the working folder, else the
                    installed one
    _paddleseg      examines one split of a PaddleSeg config, and gives a `_split_report.SplitReport`
    _paddledet      the same for PaddleDetection
    _size_cause     finds the transform that leaves images of different sizes
    _edits          writes a change to a config
"""

from anybatch._toolkits.configs._entry import doctor

__all__ = ["doctor"]
